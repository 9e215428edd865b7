"""The header of a message, in families whose turn is a series of messages."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME
from tailrace_runtime.formats import Frames

MAX_PARTS = 12
RECIPIENT = "to="
WORD = re.compile(r"[^\s<]*")


@dataclass
class Header:
    channel: str = ""
    recipient: str = ""
    body: str = ""  # The marker that ended the header, or "" if the stream ended first.

    def kind(self, frames: Frames, offered: Container[str]) -> Literal["reasoning", "content", "call"]:
        if {self.recipient or self.channel, self.body} & set(frames.reasoning):
            return "reasoning"
        if self.body != frames.call_body and self.recipient in ("", *frames.content):
            return "content"
        # A message to a built-in tool, such as a browser, counts as reasoning.
        built_in = frames.functions and not re.match(re.escape(frames.functions) + ".", self.recipient)
        return "reasoning" if built_in and self.recipient not in offered else "call"


def header_starts(frames: Frames) -> tuple[str, ...]:
    """Return the strings that a header may begin with if the markers before it are missing."""
    if frames.fields or frames.call_body:
        return (*frames.fields[:1], *frames.bodies)
    return (RECIPIENT, *frames.bodies)


def read_header(jail: Jail, frames: Frames) -> Reading[Header | None]:
    """Read a header, whose parts may come in any order. Return None if the text is not a header."""
    header, previous = Header(), ""
    wanted = markers(frames.start, *frames.fields, *frames.bodies)
    yield from jail.spaces()
    yield from jail.accept(markers(frames.role))
    for _ in range(MAX_PARTS):
        yield from jail.spaces()
        marker = yield from jail.accept(wanted)
        if marker in frames.bodies:
            header.body = marker
            return header
        if marker:
            previous = marker
            continue
        if jail.ends_within(wanted):
            jail.take(len(jail.text) - jail.position)
            return header if previous else None
        addressed = yield from jail.accept(markers(RECIPIENT))
        # Before any marker, only a recipient or a tool's name can be told from plain text.
        if not (addressed or previous or frames.call_body):
            return None
        word = yield from jail.run(WORD, MAX_NAME)
        if not (yield from jail.next_char()):
            return header if previous and not addressed else None
        if not word or (frames.call_body and not (yield from jail.peek(wanted))):
            return None
        if addressed:
            header.recipient = word
        elif frames.fields and previous == frames.fields[0]:
            header.channel = word
        previous = word
    return None
