"""Reads one turn of a model: reasoning, then content and calls."""

from collections.abc import Mapping
from typing import Any

from tailrace_pipeline.text.calls import CallParser
from tailrace_pipeline.text.headers import Header, header_starts, read_header
from tailrace_pipeline.text.jail import Jail, Markers, Reading, markers
from tailrace_pipeline.text.json_text import QUOTE, CallHead, json_value
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Plan, Spelling, distinctive, tags_among
from tailrace_runtime.formats import Envelope, Frames, ReasoningFormat, Tagged, unopened_calls

# Text after a false opener is searched again for a real one, but only if it is this short: that keeps the
# cost linear where false openers nest.
MAX_SEARCHED_AGAIN = 256
NEWLINE = markers("\n")


class TurnParser:
    def __init__(self, jail: Jail, out: Pieces, plan: Plan, tools: Mapping[str, Any]) -> None:
        self.jail, self.out, self.plan, self.tools = jail, out, plan, tools
        self.calls = CallParser(jail, out, tools)
        self.in_reasoning = False
        self.hold_reason = ""  # What the text that is held back may turn out to be.
        self._openers = plan.by_opener
        self._dropped = plan.ignored
        self._plain_until = 0  # Openers before this offset are known to be text.
        self._ends_in_draft = False  # The rest of the turn is calls, and the end of their reasoning.
        self._in_answer = False  # The last header opened a body of content.
        self._reasoning_ended_at: int | None = None  # Set if the last message was reasoning.

    def read(self, starts_in_reasoning: bool) -> Reading[None]:
        row = self.plan.reasoning
        if row and not row.splits:
            if (yield from self.jail.next_char()):
                self.out.content(row.open)
        elif row and row.frames:
            if starts_in_reasoning:
                yield from self._reasoning_message(row.frames, 0)
            else:
                yield from self._message(row.frames)
        elif row:
            yield from self._beginning(row, starts_in_reasoning)
        yield from self._unopened_section()
        yield from self._content()

    def _unopened_section(self) -> Reading[None]:
        """Read calls that lack their opener at the start of the answer. Later on, such text is prose."""
        row = self.plan.tools
        if row and unopened_calls(row, self.tools):
            spelling = next(spelling for spelling in self.plan.spellings if spelling.row is row)
            if (yield from self.jail.lookahead(self.calls.lacks_opener(self._openers[spelling.opener]))):
                yield from self.jail.spaces()
                yield from self._section(spelling.opener)
                yield from self._layout(self._content_markers())

    def _beginning(self, row: ReasoningFormat, in_reasoning: bool) -> Reading[None]:
        jail = self.jail
        self.in_reasoning = in_reasoning
        lone_close = row.closers if row.lone_close and not in_reasoning else ()
        found = yield from jail.skip_to(markers(*row.openers, *lone_close))
        if found in row.openers:
            jail.take(len(found))
        if found or in_reasoning:
            yield from self._reasoning(row)
            yield from jail.spaces()
            self.out.reasoned_since(0)
        if row.answer_open and (yield from jail.skip_past(markers(row.answer_open.strip()))):
            if row.answer_open.endswith("\n"):
                yield from jail.accept(NEWLINE)
            self._dropped = (*self._dropped, row.answer_close, row.answer_close.strip())
            yield from self._layout(self._content_markers())

    def _reasoning(self, row: ReasoningFormat) -> Reading[None]:
        jail, out = self.jail, self.out
        yield from self._begin_reasoning(markers(*row.closers))
        wanted = markers(*row.closers, *self._openers)
        while found := (yield from jail.until(wanted, out.reasoning, visible=True)):
            if found in row.closers:
                jail.take(len(found))
                break
            draft = 0 if jail.offset < self._plain_until else (yield from self._draft())
            if draft is None:
                self._ends_in_draft = True
                self._dropped = (*self._dropped, *row.closers)
                break
            jail.pass_on(draft or len(found), out.reasoning)
        self.in_reasoning, out.newlines, self._plain_until = False, 0, 0

    def _begin_reasoning(self, closers: Markers) -> Reading[None]:
        self.in_reasoning = True
        self.out.end_content()
        if not (yield from self.jail.skip_to(closers)):
            while (yield from self.jail.accept(NEWLINE)):
                pass

    def _draft(self) -> Reading[int | None]:
        """Parse calls inside reasoning as a lookahead. Return None if they are real: only closers follow.

        Otherwise return their length (0 if broken), so that no marker in an argument closes the reasoning.
        """
        jail, plan = self.jail, self.plan
        trial = CallParser(jail, Pieces(), self.tools)
        openers = markers(*self._openers)
        ignored = markers(*plan.closers, *plan.ignored, *(plan.tools.ignored if plan.tools else ()))
        self.hold_reason = "a call inside reasoning, which is real only if the turn ends with it"
        with jail as start:
            end = start
            while (found := (yield from jail.skip_to(openers))) and (
                yield from trial.section(self._openers[found])
            ):
                end = jail.offset
            while found := (yield from jail.skip_to(ignored)):
                jail.take(len(found))
            yield from jail.spaces()
            last = end > start and (yield from jail.at_normal_end())
            jail.rewind(start)
        self.hold_reason = ""
        text = jail.text[jail.position : jail.position + end - start]
        closes = any(closer in text for closer in plan.closers)
        # A draft call that was abandoned inside a raw value can run on to the end of the real call after it.
        raw = plan.tools is not None and isinstance(plan.tools.arguments, Tagged)
        ran_on = closes and raw and max(map(text.count, openers.strings)) > trial.out.calls
        broken = ran_on or trial.out.broken_calls > 0
        if last and not (broken and (closes or trial.missing_closers)):
            return None
        self._plain_until = max(end, self._failed_up_to(trial.furthest))
        return 0 if broken else end - start

    def _failed_up_to(self, furthest: int) -> int:
        return furthest if furthest - self.jail.offset > MAX_SEARCHED_AGAIN else 0

    def _content_markers(self) -> Markers:
        frames = self.plan.frames
        framing = (*self.plan.frame_ends, *header_starts(frames)) if frames else ()
        return markers(*self._openers, *self._dropped, *framing)

    def _content(self) -> Reading[None]:
        jail, out, frames = self.jail, self.out, self.plan.frames
        wanted = self._content_markers()
        while found := (yield from jail.until(wanted, out.content, visible=True)):
            if found in self._dropped or (frames and found in frames.ends):
                jail.take(len(found))
                if found in self.plan.closers:
                    out.reasoned_since(jail.offset - len(found))
                elif frames and found in frames.ends and (yield from self._has_bare_header(frames)):
                    yield from self._message(frames)
                    if self._in_answer:
                        continue
            elif jail.offset < self._plain_until:
                jail.pass_on(len(found), out.content)
                continue
            elif found in self._openers:
                is_call = yield from self._section(found)
                wanted = self._content_markers()
                if not is_call:
                    continue
            elif not (frames and (yield from self._message(frames, found == frames.start))):
                jail.pass_on(len(found), out.content)
                continue
            elif self._in_answer:
                continue
            yield from self._layout(wanted)

    def _layout(self, wanted: Markers) -> Reading[None]:
        """Drop whitespace between a marker and the next one."""
        jail = self.jail
        with jail as start:
            if not (yield from jail.spaces()):
                return
            found = yield from jail.peek(wanted)
            spellings = self._openers.get(found)
            if spellings and not (yield from jail.lookahead(self.calls.opening(spellings))):
                found = ""
            if not (found or self._ends_in_draft):
                jail.rewind(start)

    def _section(self, opener: str) -> Reading[bool]:
        jail, spellings = self.jail, self._openers[opener]
        spelling = yield from self.calls.section(spellings)
        if spelling is None:
            self._plain_until = self._failed_up_to(self.calls.furthest)
            for spelling in spellings:
                is_list = len(spelling.section_open) > 1 and not (spelling.call_open or spelling.row.bare)
                if is_list and jail.text.startswith("".join(spelling.section_open), jail.position):
                    self._stay_in_section(spelling)
            yield from self._false_opener(opener, spellings[0])
            return False
        missing_closers = tags_among(tuple(self.calls.missing_closers))
        self._dropped = tuple(dict.fromkeys((*self._dropped, *spelling.row.ignored, *missing_closers)))
        self._openers = self.plan.by_opener
        if set(self.calls.missing_closers) & set(spelling.section_close[-1:]):
            self._stay_in_section(spelling)
        return True

    def _stay_in_section(self, spelling: Spelling) -> None:
        """Keep accepting calls of a section whose closer has not come."""
        inside = self.plan.inside_section(spelling)
        if inside.call_open or isinstance(inside.row.arguments, Envelope):
            openers = [inside.opener]
        else:
            openers = [name + inside.key_open for name in self.tools]
        known = self.plan.by_opener
        self._openers = known | {opener: [inside, *known.get(opener, ())] for opener in openers}

    def _false_opener(self, opener: str, spelling: Spelling) -> Reading[None]:
        """Pass a false opener on as content. A JSON object is passed whole, as nothing in it is a call."""
        jail, sink = self.jail, self.out.content
        is_json = False
        if opener == "{" and isinstance(spelling.row.arguments, Envelope):
            with jail as start:
                jail.take(1)
                is_json = bool((yield from jail.skip_to(QUOTE)))
                jail.rewind(start)
        if is_json:
            ends = distinctive(self._content_markers().strings)
            yield from json_value(jail, sink, ends, visible=True)
        else:
            jail.pass_on(len(opener), sink)

    def _header(self, frames: Frames) -> Reading[tuple[Header | None, int]]:
        """Return the header that starts here and its length, without consuming it."""
        with self.jail as start:
            header = yield from read_header(self.jail, frames)
            length = self.jail.offset - start
            self.jail.rewind(start)
        return header, length

    def _has_bare_header(self, frames: Frames) -> Reading[bool]:
        """Return whether a complete header starts here. Without a start marker, a partial one is text."""
        header, _ = yield from self._header(frames)
        return bool(header and header.body)

    def _message(self, frames: Frames, is_announced: bool = True) -> Reading[bool]:
        """Read a header and, unless it opens content, its body. Consume nothing if there is no header."""
        jail, out, plan = self.jail, self.out, self.plan
        header, length = yield from self._header(frames)
        if header is None or not (header.body or is_announced or frames.fields):
            return False
        kind, ends = header.kind(frames, self.tools), markers(*plan.frame_ends)
        self._in_answer = kind == "content"
        if kind == "call" and not plan.framed:
            jail.pass_on(length, out.content)
            if (found := (yield from jail.until(ends, out.content, visible=True))) in frames.ends:
                jail.pass_on(len(found), out.content)
            return True
        start = jail.offset
        jail.take(length)
        if kind == "reasoning":
            yield from self._reasoning_message(frames, start)
        elif kind == "content":
            if self._reasoning_ended_at is not None:
                out.reasoned_since(self._reasoning_ended_at)
            yield from jail.skip_to(ends)
        elif frames.names_call:
            name = header.recipient.removeprefix(frames.functions)
            slipped = not header.recipient.startswith(frames.functions)
            head = CallHead(name, at_arguments=True, ended_by=header.body, slipped=slipped)
            yield from self.calls.call(plan.spellings[0], head)
        elif (yield from self.calls.section(plan.spellings)):
            self._dropped = (*plan.ignored, *self.calls.missing_closers)
        if kind != "reasoning":
            self._reasoning_ended_at = None
        return True

    def _reasoning_message(self, frames: Frames, start: int) -> Reading[None]:
        jail, out, ends = self.jail, self.out, self.plan.frame_ends
        yield from self._begin_reasoning(markers(*ends))
        wanted = markers(*ends, *header_starts(frames))
        while (found := (yield from jail.until(wanted, out.reasoning, visible=True))) and found not in ends:
            header, _ = yield from self._header(frames)
            # A body marker alone does not end reasoning, unless the format's headers may have nothing else.
            if header and header.body and (header.channel or header.recipient or frames.call_body):
                break
            jail.pass_on(len(found), out.reasoning)
        with jail as end:
            jail.take(len(found) if found in frames.ends else 0)
            out.reasoned_since(start)
            jail.rewind(end)
        self.in_reasoning, out.newlines, self._reasoning_ended_at = False, 0, end
