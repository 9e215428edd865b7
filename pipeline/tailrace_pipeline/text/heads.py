"""Reads a call from its openers to its name. If the text is not a call, the caller gets None and rewinds."""

import re

from tailrace_pipeline.text.jail import Jail, Markers, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME, CallHead, envelope_head
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.tagged import MAX_TAG, attribute
from tailrace_runtime.formats import Envelope, Literals, Tagged, unopened_calls

NAME = re.compile(r"[\w.:/@-]*")
BLANKS = re.compile(r"[ \t]*")


class HeadReader:
    """Reads call heads. If a marker is missing or doubled, the name must be that of an offered tool."""

    def __init__(self, jail: Jail, offered: tuple[str, ...]) -> None:
        self.jail, self.offered = jail, offered

    def first(self, spelling: Spelling) -> Reading[CallHead | None]:
        if not (yield from self._expect((*spelling.section_open, *spelling.call_open))):
            return None
        return (yield from self._name(spelling, spelling.row.bare))

    def first_with_slips(self, spelling: Spelling) -> Reading[CallHead | None]:
        return self.with_slips(spelling, (*spelling.section_open, *spelling.call_open), is_expected=False)

    def following(self, spelling: Spelling) -> Reading[CallHead | None]:
        if not (yield from self._expect(spelling.call_open)):
            return None
        # A call without its own opener differs from the text after it only by being inside a list.
        unmarked = spelling.row.bare or not spelling.call_open
        return (yield from self._name(spelling, unmarked and not spelling.section_close))

    def another(self, spelling: Spelling) -> Reading[CallHead | None]:
        """Read the head of a call to an offered tool, in this section or a new one."""
        yield from self._expect(spelling.section_open)
        if not (yield from self._expect(spelling.call_open)):
            return None
        return (yield from self._name(spelling, must_be_offered=True))

    def with_slips(
        self, spelling: Spelling, openers: tuple[str, ...], is_expected: bool
    ) -> Reading[CallHead | None]:
        """Read a head with missing or doubled openers. Only an expected or clear call may lack the first."""
        is_expected = is_expected or bool((yield from self.jail.peek(self.unopened(spelling))))
        for opener in openers:
            if (yield from self._expect((opener,))):
                yield from self.jail.skip_doubles(opener)
                is_expected = True
            elif not is_expected:
                return None
        if head := (yield from self._name(spelling, True, slipped=True)) if is_expected else None:
            head.slipped = True
        return head

    def unopened(self, spelling: Spelling) -> Markers:
        """Return the ways in which a call to an offered tool begins if its opener is missing."""
        return markers(*unopened_calls(spelling.row, self.offered))

    def _expect(self, openers: tuple[str, ...]) -> Reading[bool]:
        for opener in openers:
            yield from self.jail.spaces()
            if not (yield from self.jail.accept(markers(opener))):
                return False
        return True

    def _name(
        self, spelling: Spelling, must_be_offered: bool, slipped: bool = False
    ) -> Reading[CallHead | None]:
        jail, syntax = self.jail, spelling.row.arguments
        gap = yield from jail.spaces()
        if isinstance(syntax, Envelope):
            offered = self.offered if must_be_offered else None
            return (yield from envelope_head(jail, spelling, syntax, offered))
        if spelling.name_is_attribute:
            return (yield from self._attribute(spelling, must_be_offered))
        if must_be_offered:
            prefixed = (spelling.row.name_prefix + name for name in self.offered if spelling.row.name_prefix)
            if not (yield from jail.peek(markers(*self.offered, *prefixed))):
                return None
        name = _tool_name(spelling, (yield from jail.run(NAME, MAX_NAME)))
        # A marker made of letters, such as Gemma's `call:`, runs into the name when it is doubled.
        for marker in (*spelling.call_open[-1:], spelling.row.name_prefix):
            if name not in self.offered and name.removeprefix(marker) in self.offered:
                name, slipped = name.removeprefix(marker), True
        # If prose only mentions the opener, the next word may end the line and look like a name.
        doubtful = must_be_offered or (gap and isinstance(syntax, Tagged) and not spelling.name_close)
        if not re.match(r"\w", name) or (doubtful and name not in self.offered):
            return None
        is_name = yield from self._name_ends(spelling, name, slipped)
        return CallHead(name, slipped=slipped) if is_name else None

    def _attribute(self, spelling: Spelling, must_be_offered: bool) -> Reading[CallHead | None]:
        jail, syntax = self.jail, spelling.row.arguments
        tag_end = spelling.name_close[-1].removeprefix('"')
        is_quoted = (yield from jail.next_char()) in ('"', "'")
        if must_be_offered and not (is_quoted or (yield from jail.peek(markers(*self.offered)))):
            return None
        text = yield from jail.phrase(markers(tag_end, "\n", spelling.key_open, *spelling.openers), MAX_TAG)
        if text is None:
            return None
        name, rest = attribute(text, isinstance(syntax, Tagged) and syntax.escaped_attributes)
        is_closed = bool((yield from jail.accept(markers(tag_end))))
        if (must_be_offered or not is_closed) and (
            name not in self.offered or (not is_quoted and rest[:1] == " ")
        ):
            return None
        return CallHead(name, at_arguments=True, ended_by=tag_end, slipped=not is_closed) if name else None

    def _name_ends(self, spelling: Spelling, name: str, slipped: bool) -> Reading[bool]:
        """Return whether the format continues after the word, which is what makes the word a name."""
        jail, row = self.jail, spelling.row
        follows = [(*spelling.name_close, spelling.key_open)[0], *spelling.closers]
        if slipped:
            follows += [*spelling.name_close, spelling.key_open]
        elif isinstance(row.arguments, Tagged) and row.name_close[:1] != ">":
            follows += [spelling.key_open, "\n"]
        elif row.name_close.startswith("\n"):
            follows.append("\n")
        if isinstance(row.arguments, Literals) and row.bare:
            return bool((yield from jail.peek(markers(*follows))))
        yield from jail.run(BLANKS)
        if (yield from jail.peek(markers(*follows))) or (yield from jail.skip_to(markers(*follows))):
            return True
        # A normal stop counts as the closer.
        return (yield from jail.at_normal_end()) and name in self.offered and not (row.bare or slipped)


def _tool_name(spelling: Spelling, written: str) -> str:
    row = spelling.row
    if row.call_ids == "kimi":
        written = re.sub(r":\d+$", "", written)
    if len(written) >= MAX_NAME or not written.endswith(row.name_suffix):
        return ""
    return written.removeprefix(row.name_prefix).removesuffix(row.name_suffix)
