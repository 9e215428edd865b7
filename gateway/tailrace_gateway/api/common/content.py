"""Reduces a message's content to text."""

from tailrace_gateway.api.common.errors import invalid, quoted, unsupported
from tailrace_gateway.errors import ApiError
from tailrace_schemas.api.chat import Content

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"})


def not_text(kind: str, param: str) -> ApiError:
    return unsupported(
        param, f"`{param}` has type {quoted(kind)}. Only text is supported: no images, audio, video or files."
    )


def text_of(content: Content | None, param: str) -> str:
    """Parts are joined by newlines, as vLLM joins them."""
    return "\n".join(texts_of(content, param))


def texts_of(content: Content | None, param: str) -> list[str]:
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif part.type not in _TEXT_TYPES:
            raise not_text(part.type, f"{param}[{index}]")
        elif (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise invalid(f"{param}[{index}]", f"`{param}[{index}]` has no text.")
        else:
            texts.append(text)
    return texts
