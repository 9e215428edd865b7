"""Places images where the chat template expects them, and keeps text from imitating an image token.

Until rendering, an image is a mark in its message's text, so it moves along when the history is rewritten.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Message
from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_gateway.prompting.tokenizer import BREAK
from tailrace_gateway.prompting.turns import text_of

# Marks use lone surrogates, which a client's text cannot contain.
_MARK = re.compile("\udfda([0-9]+)\udfdb")
_BEFORE_A_MARK = re.compile("(?=\udfda)")
# A model's image processor adds more tokens like these around the one that the template writes.
_ABOUT_IMAGES = re.compile(r"^[<\[].*(image|img|vision|video).*[>\]]$", re.IGNORECASE)


def image_mark(number: int) -> str:
    return f"\udfda{number}\udfdb"


def without_marks(text: str) -> tuple[str, list[int]]:
    """Return a rendered prompt without its image marks, and the images' numbers in order."""
    return _MARK.sub("", text), [int(number) for number in _MARK.findall(text)]


class ImageSlots:
    def __init__(self, placeholder: str, tokens: list[str]) -> None:
        self._placeholder, self._tokens = placeholder, tokens

    @classmethod
    def of(cls, template: ChatTemplate, sample: str, added_tokens: list[str]) -> "ImageSlots | None":
        """Find the template's image tokens, or return None. `sample` is one of its text-only prompts."""
        texts = [{"type": "text", "text": word} for word in ("Before", "After")]
        with suppress(ApiError):
            plain, shown = (
                template.render([{"role": "user", "content": parts}])
                for parts in (texts, [texts[0], {"type": "image"}, texts[1]])
            )
            # Some templates close and reopen the text around an image, so ignore the tokens of plain text.
            usual = sample + plain
            others = [token for token in added_tokens if len(token) > 2 and token not in usual]
            if written := [token for token in others if token in shown]:
                start = min(shown.index(token) for token in written)
                end = max(shown.rindex(token) + len(token) for token in written)
                return cls(
                    shown[start:end], [one for one in others if one in written or _ABOUT_IMAGES.match(one)]
                )
        return None

    def render(
        self, variables: dict[str, Any], render: Callable[[dict[str, Any]], str], budget: Budget
    ) -> str:
        """Return the prompt's text, with each image's mark right after its placeholder."""
        text = render(self._with_placeholders(variables, budget))
        if not self._counts_match(text):
            text = render(self._with_placeholders(self._as_text(variables, budget), budget))
        if "\udfda" in text and not self._counts_match(text):
            raise ApiError(400, "The model's chat template cannot show these images.", param="messages")
        return text

    def _counts_match(self, text: str) -> bool:
        images = text.count("\udfda")
        return all(text.count(token) == images * self._placeholder.count(token) for token in self._tokens)

    def _with_placeholders(self, variables: dict[str, Any], budget: Budget) -> dict[str, Any]:
        return variables | {"messages": [self._message(one, budget) for one in variables["messages"]]}

    def _message(self, message: Message, budget: Budget) -> Message:
        budget.check()
        if message["role"] not in ("user", "tool") or "\udfda" not in (text := text_of(message["content"])):
            return message
        first, *after_images = _BEFORE_A_MARK.split(text)
        # Many templates take a tool's result only as a string.
        if message["role"] == "tool" and isinstance(message["content"], str):
            return message | {"content": self._placeholder.join([first, *after_images])}
        parts = [{"type": "text", "text": first}] if first else []
        for following in after_images:
            parts += [{"type": "image"}, {"type": "text", "text": following}]
        return message | {"content": parts}

    def _as_text(self, value: Any, budget: Budget) -> Any:
        """Return a copy of the messages, tools or variables with each image token split in two by `BREAK`."""
        budget.check()
        if isinstance(value, dict):
            return {self._as_text(key, budget): self._as_text(item, budget) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item, budget) for item in value]
        if isinstance(value, str):
            for token in self._tokens:
                budget.check()
                value = value.replace(token, token[0] + BREAK + token[1:])
        return value
