"""Opens image files in one way for gateways and engines, so that both accept the same ones."""

import io

from PIL import Image, ImageFile

from tailrace_schemas.records.job import IMAGE_FORMATS

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# These hold the pixels, their transparency and their orientation.
_NEEDED_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Read the header without decoding pixels. Each of Pillow's readers raises its own kinds of error."""
    file = _without_png_metadata(content) if content.startswith(_PNG_SIGNATURE) else io.BytesIO(content)
    return Image.open(file, formats=IMAGE_FORMATS)


def _without_png_metadata(content: bytes) -> io.BytesIO:
    """Drop a PNG's metadata, since Pillow refuses a damaged or large comment or profile that viewers skip."""
    kept = io.BytesIO()
    start = kept.write(_PNG_SIGNATURE)
    while start < len(content):
        # A chunk has a length, a name, its data and a checksum.
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if content[start + 4 : start + 8] in _NEEDED_PNG_CHUNKS:
            kept.write(content[start:end])
        start = end
    return kept
