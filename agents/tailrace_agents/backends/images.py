"""Decodes a job's images into the pictures that a viewer would show."""

import base64
import math
from contextlib import suppress

from PIL import Image as Pillow
from PIL import ImageFile, ImageOps

from tailrace_agents.backends.base import Refusal
from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.images.files import open_image
from tailrace_schemas.records.job import Image

# Qwen-VL's processor, and those that copy it, refuse a thinner picture.
MAX_ASPECT_RATIO = 200
# A longer strip is shrunk before it is padded, which bounds the padding.
MAX_STRIP_LENGTH = 16_384


def decode_image(image: Image) -> Pillow.Image:
    """Return the picture in RGB, upright, and on white where it is transparent. This blocks."""
    try:
        with open_image(base64.b64decode(image.data)) as file:
            _scale_transparent_colour(file)
            file.load()
            # Viewers ignore EXIF that they cannot read.
            with suppress(Exception):
                ImageOps.exif_transpose(file, in_place=True)
            picture = _padded_if_thin(_as_rgb(file))
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        message = f"The image at `{image.param}` is broken: {first_line(error)}."
        raise Refusal(message, image.param, code="invalid_image") from None
    # vLLM and transformers would read the EXIF again, and vLLM takes a cache id from it.
    picture.info.clear()
    return picture


def _scale_transparent_colour(file: ImageFile.ImageFile) -> None:
    """Scale the transparent colour to 8 bits. For these PNGs, Pillow scales only the pixels."""
    if (colour := file.info.get("transparency")) is None:
        return
    match file.tile[0].args:
        case "L;2":
            file.info["transparency"] = (colour & 0b11) * 85
        case "L;4":
            file.info["transparency"] = (colour & 0b1111) * 17
        case "RGB;16B":
            file.info["transparency"] = tuple(level >> 8 for level in colour)


def _as_rgb(picture: Pillow.Image) -> Pillow.Image:
    if picture.mode == "I;16":
        # Pillow's own conversion would make every level above 255 white.
        levels = [level >> 8 for level in range(1 << 16)]
        if "transparency" in picture.info:
            levels[picture.info.pop("transparency")] = 255
        picture = picture.convert("I").point(levels, "L")
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _padded_if_thin(picture: Pillow.Image) -> Pillow.Image:
    if max(picture.size) <= MAX_ASPECT_RATIO * min(picture.size):
        return picture
    picture.thumbnail((MAX_STRIP_LENGTH, MAX_STRIP_LENGTH))
    least = math.ceil(max(picture.size) / MAX_ASPECT_RATIO)
    padded = Pillow.new("RGB", (max(picture.width, least), max(picture.height, least)), "white")
    padded.paste(picture)
    return padded
