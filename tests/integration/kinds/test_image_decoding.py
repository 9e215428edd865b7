"""An engine's model gets the picture that a viewer shows."""

import base64
import io
import struct
import zlib

import pytest
from PIL import ExifTags, Image

from tailrace_agents.backends.base import Refusal
from tailrace_agents.backends.images import decode_image
from tailrace_schemas.records import job

WHITE, BLACK, RED = (255, 255, 255), (0, 0, 0), (255, 0, 0)
GREY, COLOUR, PALETTE, GREY_ALPHA = 0, 2, 3, 4


def decoded(content):
    return decode_image(job.Image(data=base64.b64encode(content).decode(), param="here"))


def chunk(kind, data, checksum=None):
    return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, checksum or zlib.crc32(kind + data))


def png(depth, colour_type, row, *chunks):
    """Makes a file of two pixels by hand, because Pillow cannot write most of these."""
    header = chunk(b"IHDR", struct.pack(">IIBB3x", 2, 1, depth, colour_type))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + bytes.fromhex(row)))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, chunk(b"IEND", b"")])


def transparent(colour):
    return chunk(b"tRNS", bytes.fromhex(colour))


def saved(picture, file_format, **options):
    picture.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def grey(level):
    return (level,) * 3


FILES = {
    "16-bit grey": (png(16, GREY, "1e1e c8c8"), [grey(30), grey(200)]),
    "16-bit grey, transparent": (png(16, GREY, "1234 1235", transparent("1234")), [WHITE, grey(18)]),
    "16-bit grey with alpha": (png(16, GREY_ALPHA, "00000000 8080ffff"), [WHITE, grey(128)]),
    "16-bit colour, transparent": (
        png(16, COLOUR, "123400000000 ffff00000000", transparent("123400000000")),
        [WHITE, RED],
    ),
    "4-bit grey, transparent": (png(4, GREY, "58", transparent("0005")), [WHITE, grey(136)]),
    "2-bit grey, transparent": (png(2, GREY, "60", transparent("0001")), [WHITE, grey(170)]),
    "grey with alpha": (png(8, GREY_ALPHA, "0000 00ff"), [WHITE, BLACK]),
    "palette, half transparent": (
        png(8, PALETTE, "0001", chunk(b"PLTE", bytes(BLACK + RED)), transparent("80")),
        [grey(127), RED],
    ),
    "cmyk": (saved(Image.new("CMYK", (2, 1), (0, 255, 255, 0)), "JPEG"), [RED, RED]),
    "jpeg, bad exif": (
        saved(Image.new("L", (2, 1)), "JPEG", exif=b"Exif\0\0nonsense", dpi=(72, 72)),
        [BLACK] * 2,
    ),
    "webp, bad exif": (saved(Image.new("RGB", (2, 1)), "WEBP", exif=b"nonsense", lossless=True), [BLACK] * 2),
    "png, bad exif": (png(8, GREY, "00ff", chunk(b"eXIf", b"nonsense")), [BLACK, WHITE]),
    "damaged comment": (png(8, GREY, "00ff", chunk(b"tEXt", b"a\0b", checksum=1)), [BLACK, WHITE]),
    "huge comment": (
        png(8, GREY, "00ff", chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3 << 20)))),
        [BLACK, WHITE],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_colours(name):
    content, expected = FILES[name]
    picture = decoded(content)
    assert (picture.mode, [picture.getpixel((x, 0)) for x in range(2)]) == ("RGB", expected)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright_and_loses_its_metadata(file_format):
    """vLLM would take an `ImageID` for the picture's name in its cache."""
    picture, exif = Image.new("L", (32, 16)), Image.Exif()
    picture.paste(255, (0, 0, 16, 16))
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.ImageID: "chosen"})
    upright = decoded(saved(picture, file_format, exif=exif))
    assert (upright.size, dict(upright.getexif())) == ((16, 32), {})
    assert upright.getpixel((8, 4))[0] > 250 and upright.getpixel((8, 28))[0] < 5


@pytest.mark.parametrize(
    ("size", "expected"), [((1000, 5), (1000, 5)), ((1001, 2), (1001, 6)), ((1, 100_000), (82, 16_384))]
)
def test_a_thin_strip_is_padded_to_a_shape_that_processors_take(size, expected):
    picture = decoded(saved(Image.new("RGB", size, RED), "PNG"))
    assert picture.size == expected
    assert {colour for _, colour in picture.getcolors()} - {WHITE} == {RED}


@pytest.mark.parametrize("file_format", job.IMAGE_FORMATS)
def test_half_a_file_is_refused(file_format):
    content = saved(Image.effect_noise((64, 64), 50), file_format)
    with pytest.raises(Refusal, match="`here` is broken"):
        decoded(content[: len(content) // 2])
