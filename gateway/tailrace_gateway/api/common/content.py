"""Reduces a message's content to text and images."""

import base64
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tailrace_gateway.api.common.errors import invalid, quoted, unsupported
from tailrace_gateway.errors import ApiError
from tailrace_runtime.encoding.text import decode
from tailrace_schemas.api.chat import Content, ContentPart

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"})
_THINKING_TYPES = frozenset({"thinking", "reasoning"})
# Only the provider that wrote them can read these.
_SEALED_TYPES = frozenset({"redacted_thinking", "encrypted_content"})
IMAGE_TYPES = ("image", "image_url", "input_image")
_FILE_TYPES = ("file", "input_file")
_MEDIA = {
    **dict.fromkeys(IMAGE_TYPES, "An image"),
    **dict.fromkeys(("audio_url", "input_audio"), "A sound recording"),
    **dict.fromkeys(("video_url", "input_video", "input_video_reference"), "A video"),
    **dict.fromkeys((*_FILE_TYPES, "document"), "A file"),
}


class ImageLink(NamedTuple):
    # The URL is empty if the client referred to the image in another way, such as by file id.
    url: str
    param: str


Piece: TypeAlias = str | ImageLink


def not_text(kind: str, param: str) -> ApiError:
    message = f"`{param}` has type {quoted(kind)}. Only text is supported, and images from users and tools."
    return unsupported(param, message)


def note_for(kind: str, param: str) -> str:
    """Return a note to replace media in a tool result. An error would fail all of the agent's later turns."""
    if kind not in _MEDIA:
        raise not_text(kind, param)
    return f"[{_MEDIA[kind]} was left out, because this model reads only text.]"


def labelled(tag: str, labels: dict[str, str | None], pieces: list[Piece]) -> list[Piece]:
    """Wrap a document in tags, with its labels first. A document without labels is returned unchanged."""
    lines = [f"{label}: {value}" for label, value in labels.items() if value]
    return ["\n".join([f"<{tag}>", *lines, ""]), *pieces, f"</{tag}>"] if lines else pieces


def file_text(media_type: str, encoded: str) -> str | None:
    """Decode a file from base 64. Return None unless it is plain text."""
    if encoded and "pdf" not in media_type:
        with suppress(ValueError):
            text = decode(base64.b64decode(encoded, validate=True))
            if not text.startswith("%PDF") and "\0" not in text:
                return text
    return None


def _file(part: ContentPart, param: str, is_result: bool) -> list[Piece]:
    file = part.file or part
    header, _, encoded = (file.file_data or "").rpartition(";base64,")
    if (text := file_text(header, encoded)) is None:
        if not is_result:
            raise unsupported(
                param, f"`{param}` is a file. Only plain text is supported, sent as `file_data`."
            )
        text = note_for(part.type, param)
    return labelled("document", {"File name": file.filename}, [text])


def note_for_unseen_image(image: ImageLink, *, is_result: bool) -> str:
    """Handle an image for a text-only model: return a note in a tool result, and raise elsewhere."""
    if not is_result:
        raise unsupported(image.param, f"`{image.param}` is an image, and this model reads only text.")
    return note_for("image", image.param)


def joined(pieces: list[Piece]) -> str | list[Piece]:
    """Join text-only content with newlines, as vLLM does. `images.py` joins content that has images."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "\n".join(texts) if len(texts) == len(pieces) else pieces


def only_text(pieces: list[Piece], *, is_result: bool = False) -> list[str]:
    """Return text for a field where no model takes images. An image raises, except in a tool result."""
    if not is_result and (image := next((one for one in pieces if isinstance(one, ImageLink)), None)):
        raise not_text("image", image.param)
    return [piece if isinstance(piece, str) else note_for("image", piece.param) for piece in pieces]


def text_of(content: Content | None, param: str) -> str:
    return "\n".join(texts_of(content, param))


def texts_of(content: Content | None, param: str, *, is_result: bool = False) -> list[str]:
    return only_text(pieces_of(content, param, is_result=is_result), is_result=is_result)


def pieces_of(content: Content | None, param: str, *, is_result: bool = False) -> list[Piece]:
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for index, part in enumerate(content):
        at = f"{param}[{index}]"
        if isinstance(part, str):
            pieces.append(part)
        elif part.type in _TEXT_TYPES:
            if (text := part.refusal if part.type == "refusal" else part.text) is None:
                raise invalid(at, f"`{at}` has no text.")
            pieces.append(text)
        elif part.type in _THINKING_TYPES or part.type in _SEALED_TYPES:
            continue
        elif part.type in IMAGE_TYPES:
            url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
            pieces.append(ImageLink(url if isinstance(url, str) else "", at))
        elif part.type in _FILE_TYPES:
            pieces += _file(part, at, is_result)
        elif is_result:
            pieces.append(note_for(part.type, at))
        else:
            raise not_text(part.type, at)
    return pieces


def thinking_of(content: Content | None, param: str) -> str:
    """Return the reasoning that the client sent back in the content parts of an assistant message."""
    thoughts = [
        part.text or text_of(part.thinking, f"{param}[{index}].thinking")
        for index, part in enumerate(content if isinstance(content, list) else ())
        if isinstance(part, ContentPart) and part.type in _THINKING_TYPES
    ]
    return "\n".join(filter(None, thoughts))
