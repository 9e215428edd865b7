"""Reads a run of calls in any format: openers, the name, the arguments, closers."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tailrace_pipeline.text.heads import NAME, HeadReader
from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME, CallHead, envelope_rest, json_arguments
from tailrace_pipeline.text.literals import LiteralArguments
from tailrace_pipeline.text.nested import NestedArguments
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.tagged import TaggedArguments
from tailrace_pipeline.text.values import Schema
from tailrace_pipeline.text.wrappers import Unwrapper, wrapper_keys
from tailrace_runtime.formats import CALL_ID, Envelope, Json, Literals, Nested, Tagged

# Stray punctuation that a model's slip (a small format error) leaves between two calls of a list.
STRAY_PUNCTUATION = re.compile(r"[\s,;)}]*")


class CallParser:
    def __init__(self, jail: Jail, out: Pieces, tools: Mapping[str, Any]) -> None:
        self.jail, self.out, self.tools = jail, out, tools
        self.furthest = 0  # How far the last attempt read before it failed.
        self.missing_closers: list[str] = []  # Closers that were not where they belong, and may still come.
        self._heads = HeadReader(jail, tuple(tools))

    def opening(self, spellings: Sequence[Spelling]) -> Reading[tuple[Spelling, CallHead] | None]:
        """Read from an opener to the first name. If no name follows, consume nothing."""
        jail = self.jail
        self.furthest = jail.offset
        attempts = [(spelling, self._heads.first) for spelling in spellings]
        attempts += [(spelling, self._heads.first_with_slips) for spelling in spellings if spelling.openers]
        with jail as start:
            for spelling, read_head in attempts:
                if head := (yield from read_head(spelling)):
                    head.slipped = head.slipped or spelling.is_slip
                    return spelling, head
                self.furthest = max(self.furthest, jail.offset)
                jail.rewind(start)
        return None

    def lacks_opener(self, spellings: Sequence[Spelling]) -> Reading[bool]:
        """Read a call's head if one starts here without its opener, and return whether one did."""
        yield from self.jail.spaces()
        if not (yield from self.jail.peek(self._heads.unopened(spellings[0]))):
            return False
        return bool((yield from self.opening(spellings)))

    def section(self, spellings: Sequence[Spelling]) -> Reading[Spelling | None]:
        """Read the calls that start here, if any, and return their spelling."""
        if (opened := (yield from self.opening(spellings))) is None:
            return None
        head: CallHead | None
        spelling, head = opened
        while head:
            yield from self.call(spelling, head)
            yield from self._skip_stray_closers(spelling, spelling.section_close)
            head = yield from self._next_head(spelling)
        yield from self._close(spelling, spelling.section_close)
        yield from self._skip_stray_closers(spelling)
        return spelling

    def call(self, spelling: Spelling, head: CallHead) -> Reading[None]:
        jail, out, syntax = self.jail, self.out, spelling.row.arguments
        # A tool without a schema has no parameters, and a name that was not offered may have any.
        parameters = self.tools.get(head.name) or ({"properties": {}} if head.name in self.tools else None)
        schema = Schema([parameters], parameters)
        schema.wrappers = wrapper_keys(schema)
        # In JSON, the first key's quote may arrive long before the key, so the quote is sent without waiting.
        is_json = isinstance(syntax, Envelope | Json)
        out.begin_call(head.name, Unwrapper(schema, '{"' if is_json and schema.keys() else "{"))
        if head.slipped or (head.ended_by and (yield from jail.skip_doubles(head.ended_by))):
            out.slip()
        if not (isinstance(syntax, Envelope) or head.at_arguments):
            yield from self._end_name(spelling)
        if isinstance(syntax, Envelope):
            yield from envelope_rest(jail, out, spelling, syntax, head)
        elif isinstance(syntax, Tagged):
            another_call = partial(self._heads.another, spelling)
            yield from TaggedArguments(jail, out, spelling, syntax, schema, another_call).read()
        elif isinstance(syntax, Nested):
            yield from NestedArguments(jail, out, spelling, syntax).read(schema)
        elif isinstance(syntax, Literals):
            yield from LiteralArguments(jail, out, spelling, syntax, schema, tuple(self.tools)).read()
        else:
            yield from json_arguments(jail, out, spelling)
        self.missing_closers = []
        yield from self._close(spelling, spelling.call_close, spelling.section_close)
        out.end_call()

    def _end_name(self, spelling: Spelling) -> Reading[None]:
        jail = self.jail
        for marker in spelling.name_close:
            yield from jail.spaces()
            if marker == CALL_ID:
                yield from jail.run(NAME, MAX_NAME)
            elif (yield from jail.accept(markers(marker))):
                if (yield from jail.skip_doubles(marker)):
                    self.out.slip()
            elif jail.ends_within(markers(marker)):
                jail.take(len(jail.text) - jail.position)

    def _next_head(self, spelling: Spelling) -> Reading[CallHead | None]:
        jail = self.jail
        in_list = bool(spelling.section_close)
        if in_list:
            yield from jail.skip_past(spelling.separator)
        with jail as start:
            yield from jail.spaces()
            yield from jail.accept(spelling.separator)
            if head := (yield from self._heads.following(spelling)):
                return head
            jail.rewind(start)
            # While the section or the last call is still open, another call is expected.
            is_expected = in_list or (
                bool(self.missing_closers) and isinstance(spelling.row.arguments, Envelope)
            )
            yield from jail.run(STRAY_PUNCTUATION, MAX_NAME) if is_expected else jail.spaces()
            if not (head := (yield from self._heads.with_slips(spelling, spelling.call_open, is_expected))):
                jail.rewind(start)
        return head

    def _close(
        self, spelling: Spelling, closers: tuple[str, ...], then: tuple[str, ...] = ()
    ) -> Reading[None]:
        jail = self.jail
        for number, closer in enumerate(closers):
            yield from self._skip_stray_closers(spelling, (*closers[number:], *then))
            wanted = markers(closer)
            with jail as start:
                yield from jail.spaces()
                if (yield from jail.accept(wanted)):
                    continue
                if jail.ends_within(wanted):
                    jail.take(len(jail.text) - jail.position)
                else:
                    jail.rewind(start)
                    self.out.slip()
            self.missing_closers.append(closer)

    def _skip_stray_closers(self, spelling: Spelling, expected: tuple[str, ...] = ()) -> Reading[None]:
        """Skip doubled closers, and the closers of a related format."""
        jail = self.jail
        while (found := (yield from jail.skip_to(spelling.any_closer))) and found not in expected:
            jail.take(len(found))
            self.out.slip()
