"""Reads a run of calls in any format: openers, the name, the arguments, closers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME, CallHead, envelope_head, envelope_rest, json_arguments
from tailrace_pipeline.text.literals import LiteralArguments
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.tagged import MAX_TAG, NestedArguments, TaggedArguments, attribute
from tailrace_pipeline.text.values import Schema
from tailrace_runtime.formats import CALL_ID, Envelope, Literals, Nested, Tagged

NAME = re.compile(r"[\w.:/@-]*")
BLANKS = re.compile(r"[ \t]*")


class CallParser:
    def __init__(self, jail: Jail, out: Pieces, tools: Mapping[str, Any]) -> None:
        self.jail, self.out, self.tools = jail, out, tools
        self.furthest = 0  # How far the last attempt read before it failed.
        self.owed: list[str] = []  # Closers that were not where they belong, and may still come.

    def opening(self, spellings: Sequence[Spelling]) -> Reading[tuple[Spelling, CallHead] | None]:
        """Reads from an opener to the first name. If none follows, nothing is read."""
        jail = self.jail
        self.furthest = jail.offset
        with jail as start:
            for spelling in spellings:
                opened = yield from self._expect(spelling.section_open)
                if opened and (head := (yield from self._head(spelling, spelling.row.bare))):
                    return spelling, head
                self.furthest = max(self.furthest, jail.offset)
                jail.rewind(start)
        return None

    def section(self, spellings: Sequence[Spelling]) -> Reading[Spelling | None]:
        """Reads the calls that start here, if any, and returns how they were spelled."""
        if (opened := (yield from self.opening(spellings))) is None:
            return None
        head: CallHead | None
        spelling, head = opened
        while head:
            yield from self.call(spelling, head)
            head = yield from self._next_head(spelling)
        yield from self._close(spelling.section_close)
        return spelling

    def call(self, spelling: Spelling, head: CallHead) -> Reading[None]:
        jail, out, syntax = self.jail, self.out, spelling.row.arguments
        out.begin_call(head.name)
        parameters = self.tools.get(head.name)
        schema = Schema([parameters], parameters)
        if isinstance(syntax, Envelope):
            yield from envelope_rest(jail, out, spelling, syntax, head)
        else:
            for marker in () if head.at_arguments else spelling.name_close:
                yield from jail.spaces()
                yield from jail.run(NAME, MAX_NAME) if marker == CALL_ID else jail.accept(markers(marker))
            if isinstance(syntax, Tagged):
                yield from TaggedArguments(jail, out, spelling, syntax, schema).read()
            elif isinstance(syntax, Nested):
                yield from NestedArguments(jail, out, spelling, syntax).read(schema)
            elif isinstance(syntax, Literals):
                yield from LiteralArguments(jail, out, spelling, syntax, schema).read()
            else:
                yield from json_arguments(jail, out, spelling)
        self.owed = []
        yield from self._close(spelling.call_close)
        out.end_call()

    def _next_head(self, spelling: Spelling) -> Reading[CallHead | None]:
        jail, row = self.jail, spelling.row
        in_list = bool(spelling.section_close)
        if in_list:
            jail.take(len((yield from jail.skip_to(spelling.separator))))
        with jail as start:
            yield from jail.spaces()
            yield from jail.accept(spelling.separator)
            # Without an opener of its own, only its place in a list sets a call apart from what follows.
            unmarked = row.bare or not spelling.call_open
            head = yield from self._head(spelling, unmarked and not in_list)
            if not head and self.owed and isinstance(row.arguments, Envelope):
                jail.rewind(start)
                jail.take(len((yield from jail.skip_to(markers(",")))))
                yield from jail.spaces()
                head = yield from envelope_head(jail, spelling, row.arguments, tuple(self.tools))
            if not head:
                jail.rewind(start)
        return head

    def _expect(self, openers: tuple[str, ...]) -> Reading[bool]:
        for opener in openers:
            yield from self.jail.spaces()
            if not (yield from self.jail.accept(markers(opener))):
                return False
        return True

    def _close(self, closers: tuple[str, ...]) -> Reading[None]:
        jail = self.jail
        for closer in closers:
            wanted = markers(closer)
            with jail as start:
                yield from jail.spaces()
                if (yield from jail.accept(wanted)):
                    continue
                if jail.only_begins(wanted):
                    jail.take(len(jail.text) - jail.place)
                else:
                    jail.rewind(start)
            self.owed.append(closer)

    def _head(self, spelling: Spelling, bare: bool) -> Reading[CallHead | None]:
        jail, syntax = self.jail, spelling.row.arguments
        if not (yield from self._expect(spelling.call_open)):
            return None
        gap = yield from jail.spaces()
        offered = tuple(self.tools)
        if isinstance(syntax, Envelope):
            return (yield from envelope_head(jail, spelling, syntax, offered if bare else None))
        if spelling.name_is_attribute:
            return (yield from self._attribute_head(spelling))
        if bare and not (yield from jail.peek(markers(*offered))):
            return None
        name = self._tool_name(spelling, (yield from jail.run(NAME, MAX_NAME)))
        # After a mere mention of the opener, the line may well end with one more word.
        doubtful = bare or (gap and isinstance(syntax, Tagged) and not spelling.name_close)
        if not re.match(r"\w", name) or (doubtful and name not in self.tools):
            return None
        return CallHead(name) if (yield from self._name_ends(spelling, name)) else None

    def _attribute_head(self, spelling: Spelling) -> Reading[CallHead | None]:
        jail, syntax = self.jail, spelling.row.arguments
        tag_end = spelling.name_close[-1].removeprefix('"')
        text = yield from jail.phrase(markers(tag_end, "\n"), MAX_TAG)
        if text is None or not (yield from jail.accept(markers(tag_end))):
            return None
        name, _ = attribute(text, isinstance(syntax, Tagged) and syntax.escaped_attributes)
        return CallHead(name, at_arguments=True) if name else None

    @staticmethod
    def _tool_name(spelling: Spelling, written: str) -> str:
        row = spelling.row
        if row.call_ids == "kimi":
            written = re.sub(r":\d+$", "", written)
        if len(written) >= MAX_NAME or not written.endswith(row.name_suffix):
            return ""
        return written.removeprefix(row.name_prefix).removesuffix(row.name_suffix)

    def _name_ends(self, spelling: Spelling, name: str) -> Reading[bool]:
        """A word is a name only if the format goes on after it."""
        jail, row = self.jail, spelling.row
        follows = [(*spelling.name_close, spelling.key_open)[0], *spelling.closers]
        if isinstance(row.arguments, Tagged) and row.name_close[:1] != ">":
            follows += [spelling.key_open, "\n"]
        elif row.name_close.startswith("\n"):
            follows.append("\n")
        if isinstance(row.arguments, Literals) and row.bare:
            return bool((yield from jail.peek(markers(*follows))))
        yield from jail.run(BLANKS)
        if (yield from jail.peek(markers(*follows))) or (yield from jail.skip_to(markers(*follows))):
            return True
        # A normal stop counts as the closer.
        return not (yield from jail.next_char()) and not jail.cut and name in self.tools and not row.bare
