"""Decodes a job's images, of which a gateway has checked only the headers."""

import base64
import io

from PIL import Image as Pillow
from PIL import ImageOps

from tailrace_agents.backends.base import Refusal
from tailrace_agents.model_files.folders import first_line
from tailrace_schemas.job import IMAGE_FORMATS, Image


def decode_image(image: Image) -> Pillow.Image:
    """Upright, and on white where it is transparent, as vLLM has it. Blocks."""
    try:
        with Pillow.open(io.BytesIO(base64.b64decode(image.data)), formats=IMAGE_FORMATS) as file:
            picture = ImageOps.exif_transpose(file)
        if picture.has_transparency_data:
            picture = Pillow.alpha_composite(
                Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")
            )
        return picture.convert("RGB")
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        message = f"The image at `{image.param}` is broken: {first_line(error)}."
        raise Refusal(message, image.param, code="invalid_image") from None
