"""Keeps the text of users and tools from opening or closing a turn.

A tokenizer matches `<|im_end|>` anywhere, so a web page in a tool's result could end that turn and forge a
system turn. This module splits such tokens in two before the template sees them.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from tailrace_gateway.offload import LARGE_BYTES, TEXT_SPEEDUP
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.chat import ChatFormat
from tailrace_gateway.prompting.conversation import Conversation, Message
from tailrace_gateway.prompting.probes import TurnSamples, turn_samples
from tailrace_gateway.prompting.tokenizer import BREAK
from tailrace_gateway.prompting.turns import text_of
from tailrace_runtime.formats import reasoning_formats, tool_formats

_UNTRUSTED_ROLES = ("user", "tool")
# This matches template code that removes a word, such as `content.replace('/think', '')`.
_REMOVAL = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")\s*\)""")


class TurnGuard:
    def __init__(self, chat: ChatFormat, added_tokens: Iterable[str], eos_tokens: Iterable[str]) -> None:
        source = chat.template.source
        # Some tokenizers also add words, and runs of white space.
        markers = [token for token in added_tokens if len(token) > 2 and re.search(r"[^\w\s▁]", token)]
        found = _turn_tokens(turn_samples(chat.template, chat.dialect), markers)
        self.tokens = sorted(
            found.union(token for token in eos_tokens if token in markers and token in source)
        )
        self._removed_words = {word for _, word in _REMOVAL.findall(source)}

    def guarded(self, conversation: Conversation, budget: Budget) -> Conversation:
        return replace(conversation, messages=[self._message(one, budget) for one in conversation.messages])

    def _message(self, message: Message, budget: Budget) -> Message:
        if message["role"] not in _UNTRUSTED_ROLES:
            return message
        budget.check()
        for field in ("content", "name"):
            text = text_of(message.get(field))
            if (broken := self._broken(text, budget)) is not text:
                message = message | {field: broken}
        return message

    def _broken(self, text: str, budget: Budget) -> str:
        """Split each turn token in the text with `BREAK`. Return the same object if there are none."""
        if len(text) > LARGE_BYTES * TEXT_SPEEDUP:
            budget.need_thread()
        # If the template removes a word, the text on both sides of it may join into a token.
        bare = text
        while word := next((word for word in self._removed_words if word in bare), None):
            budget.check()
            bare = bare.replace(word, "")
        if not any(token in bare for token in self.tokens):
            return text
        for token in self.tokens:
            # This loop repeats only for a token that can overlap itself.
            while token in bare:
                budget.check()
                bare = bare.replace(token, token[0] + BREAK + token[1:])
        return bare


def _turn_tokens(samples: TurnSamples, markers: list[str]) -> set[str]:
    """Return the markers that the template writes around a turn of any role."""
    if not markers:
        return set()
    find = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True)))).findall
    tokens = set(find(samples.without_tools))
    calling = find(samples.ending_in_call)
    result_opening = _after_common_start(find(samples.before_result), calling)
    openers = tokens - set(find(samples.after_answer))
    # If results are wrapped in an ordinary turn, clients may write their tags, such as `<tool_response>`.
    turn_start = next((position for position, token in enumerate(result_opening) if token in openers), None)
    if turn_start is None:
        tokens |= {*result_opening, *find(samples.after_result)} - set(calling)
    else:
        tokens |= set(result_opening[:turn_start])
    # A turn that makes a call may have its own closing token.
    tokens |= set(calling[-1:])
    in_question = set(find(samples.question))
    return {token for token in tokens if not _lies_inside_turns(token, token in in_question)}


def _after_common_start(tokens: list[str], others: list[str]) -> list[str]:
    position = 0
    while position < min(len(tokens), len(others)) and tokens[position] == others[position]:
        position += 1
    return tokens[position:]


def _lies_inside_turns(token: str, is_in_question: bool) -> bool:
    """Return whether templates use the token inside answers or instructions, so users may write it too."""
    whole = ["<tools>", "</tools>"]
    # A marker such as `<|channel>thought` is a token and some text. But `<|open|>` also opens turns.
    with_text: list[str] = []
    for reasoning in reasoning_formats():
        whole += reasoning.closers
        # In the other families, the opener is part of a message's header.
        if not reasoning.frames:
            with_text += reasoning.openers
    for tools in tool_formats():
        whole += (tools.call_open.strip(), tools.call_close.strip(), tools.section_open.strip())
        with_text.append(tools.section_close.strip())
    if token in whole or token in with_text:
        return True
    return not is_in_question and any(token in marker for marker in with_text)
