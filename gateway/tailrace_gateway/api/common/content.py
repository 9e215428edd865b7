"""Reduces a message's content to text."""

from tailrace_gateway.api.common.errors import invalid, quoted, unsupported
from tailrace_gateway.errors import ApiError
from tailrace_schemas.api.chat import Content, ContentPart

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"})
_THINKING_TYPES = frozenset({"thinking", "reasoning"})
# Only the provider that wrote them can read these.
_SEALED_TYPES = frozenset({"redacted_thinking", "encrypted_content"})
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("audio_url", "input_audio"), "A sound recording"),
    **dict.fromkeys(("video_url", "input_video"), "A video"),
    **dict.fromkeys(("file", "input_file", "document"), "A file"),
}


def not_text(kind: str, param: str) -> ApiError:
    return unsupported(
        param, f"`{param}` has type {quoted(kind)}. Only text is supported: no images, audio, video or files."
    )


def note_for(kind: str, param: str) -> str:
    """What stands for media in a tool's result. A refusal would hit every later turn of that agent too."""
    if kind not in _MEDIA:
        raise not_text(kind, param)
    return f"[{_MEDIA[kind]} was left out, because this model reads only text.]"


def text_of(content: Content | None, param: str, *, is_result: bool = False) -> str:
    """Parts are joined by newlines, as vLLM joins them."""
    return "\n".join(texts_of(content, param, is_result=is_result))


def texts_of(content: Content | None, param: str, *, is_result: bool = False) -> list[str]:
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(content):
        at = f"{param}[{index}]"
        if isinstance(part, str):
            texts.append(part)
        elif part.type in _TEXT_TYPES:
            if (text := part.refusal if part.type == "refusal" else part.text) is None:
                raise invalid(at, f"`{at}` has no text.")
            texts.append(text)
        elif part.type in _THINKING_TYPES or part.type in _SEALED_TYPES:
            continue
        elif is_result:
            texts.append(note_for(part.type, at))
        else:
            raise not_text(part.type, at)
    return texts


def thinking_of(content: Content | None, param: str) -> str:
    """Earlier reasoning that came back among the parts of an assistant's message."""
    thoughts = [
        part.text or text_of(part.thinking, f"{param}[{index}].thinking")
        for index, part in enumerate(content if isinstance(content, list) else ())
        if isinstance(part, ContentPart) and part.type in _THINKING_TYPES
    ]
    return "\n".join(filter(None, thoughts))
