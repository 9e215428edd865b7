"""Converts arguments with one tag each, and raw text for values, to JSON as they arrive."""

import re
from collections.abc import Callable

from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME, OPEN, CallHead, json_arguments, json_value
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.values import NON_STRINGS, STRING, Schema, Value, escaped, quoted
from tailrace_runtime.formats import Tagged, markers_of

MAX_TAG = 4 * MAX_NAME
ATTRIBUTE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^\s"']+))(.*)""", re.DOTALL)
STATED_TYPE = re.compile(r"""\b(?:string|type)=["']?(\w+)""")
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
KEY = re.compile(r"[\w.$-]*")


def attribute(text: str, escapes: bool) -> tuple[str, str]:
    """Split the text into its leading attribute value and the rest."""
    if not (match := ATTRIBUTE.match(text)):
        return "", text
    value = match[1] or match[2] or match[3] or ""
    return (value.replace("&quot;", '"').replace("&amp;", "&") if escapes else value), match[4]


class TaggedArguments:
    def __init__(
        self,
        jail: Jail,
        out: Pieces,
        spelling: Spelling,
        tags: Tagged,
        schema: Schema,
        another_call: Callable[[], Reading[CallHead | None]],
    ) -> None:
        self.jail, self.out, self.spelling, self.tags, self.schema = jail, out, spelling, tags, schema
        self.another_call = another_call
        self.key_closers = markers_of(tags.key_close)
        self.is_attribute = tags.key_open.endswith('"')
        self.seen: set[str] = set()

    def read(self) -> Reading[None]:
        jail, out, spelling = self.jail, self.out, self.spelling
        yield from jail.spaces()
        if (yield from self._as_one_object()):
            return
        wanted, no_arguments = markers(spelling.key_open, *spelling.ends), "{}"
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(wanted)
            if found == spelling.key_open or (not found and (yield from jail.lookahead(self._is_new_key()))):
                if not (yield from self._argument()):
                    yield from jail.until(markers(*spelling.ends), out.arguments)
                    return
            elif found or jail.ends_within(markers(*spelling.closers)):
                # A normal stop after a whole argument counts as the closer.
                if found or not jail.cut:
                    out.arguments("}" if self.seen else no_arguments)
                return
            elif jail.cut and jail.ends_within(wanted):
                jail.take(len(jail.text) - jail.position)
                return
            elif (yield from jail.until(wanted, out.arguments)):
                no_arguments = ""
            else:
                return

    def _as_one_object(self) -> Reading[bool]:
        jail, whole = self.jail, self.tags.whole
        if whole and (yield from jail.accept(markers(whole[0]))):
            tag_end = markers(markers_of(self.tags.key_close)[-1])
            yield from jail.phrase(tag_end, MAX_TAG)
            yield from jail.accept(tag_end)
            yield from jail.spaces()
            yield from json_value(jail, self.out.arguments, (whole[1], *self.spelling.ends))
            yield from jail.skip_past(markers(whole[1]))
            return True
        if not (yield from jail.peek(OPEN)):
            return False
        yield from json_arguments(jail, self.out, self.spelling)
        return True

    def _argument(self) -> Reading[bool]:
        """Read one argument. Return False if the arguments are cut off inside it."""
        jail, out, key_open = self.jail, self.out, self.spelling.key_open
        if not (yield from jail.accept(markers(key_open))) or (yield from jail.skip_doubles(key_open)):
            out.slip()
        out.arguments(", " if self.seen else "{")
        with jail as start:
            if (found := (yield from self._attribute_key() if self.is_attribute else self._key())) is None:
                length = jail.offset - start
                jail.rewind(start)
                written = jail.take(length).partition(self.key_closers[0])[0]
                out.arguments('"' + escaped(written.lstrip("\"'")))
                return False
        key, types = found
        self.seen.add(key)
        out.arguments(quoted(key) + ": ")
        value = Value(out.arguments, out.untyped, types)
        closed = yield from self._value(value)
        value.close() if closed else value.cut()
        return closed

    def _inside_tag(self, *ends: str) -> Reading[tuple[str, str]]:
        """Return the tag's text and the one of `ends` that closed it, or "" if another marker came first."""
        others = (self.spelling.key_open, self.tags.value_close, *self.spelling.closers)
        text = yield from self.jail.phrase(markers(*ends, *others), MAX_TAG)
        if text is None or (yield from self.jail.peek(markers(*ends, *others))) not in ends:
            return text or "", ""
        return text, (yield from self.jail.accept(markers(*ends)))

    def _key(self) -> Reading[tuple[str, frozenset[str]] | None]:
        jail, (key_close, *value_open) = self.jail, self.key_closers
        # If no tag opens the value, a line break can replace the key's closer.
        text, end = yield from self._inside_tag(key_close, *value_open or ["\n"])
        key = text.strip()
        if not end or (end == "\n" and not self.schema.lists(key)):
            return None
        if end == "\n":
            jail.rewind(jail.offset - 1)
        if end != key_close:
            self.out.slip()
        elif value_open and not (yield from self._open_value(value_open[0])):
            return None
        return key, self.schema.member(key).types()

    def _open_value(self, opener: str) -> Reading[bool]:
        """Read the value's opener, past K2 Horizon's type tag. Return False if the stream ends first."""
        jail = self.jail
        with jail as start:
            between, end = yield from self._inside_tag(opener)
            if end:
                if self.key_closers[0] in between or (yield from jail.skip_doubles(opener)):
                    self.out.slip()
                return True
            if not (yield from jail.next_char()) and jail.cut:
                return False
            jail.rewind(start)
        self.out.slip()
        yield from jail.accept(markers(self.tags.gap))
        return True

    def _attribute_key(self) -> Reading[tuple[str, frozenset[str]] | None]:
        text, end = yield from self._inside_tag(self.key_closers[-1].removeprefix('"'))
        key, rest = attribute(text, self.tags.escaped_attributes)
        if not (end and key):
            return None
        if self.tags.typed_key_close and (stated := STATED_TYPE.search(rest)):
            return key, STRING if stated[1].lower() in ("true", "string") else NON_STRINGS
        return key, self.schema.member(key).types()

    def _is_new_key(self) -> Reading[bool]:
        """Read a key, and return whether it is new, closed, and listed (or the schema lists no keys)."""
        jail = self.jail
        if self.is_attribute:
            yield from jail.accept(markers('"', "'"))
        key = yield from jail.run(KEY, MAX_NAME)
        if not key or key in self.seen or not (self.schema.lists(key) or not self.schema.keys()):
            return False
        closers = ('"', "'", ">") if self.is_attribute else self.key_closers
        return bool((yield from jail.peek(markers(*closers))))

    def _value(self, value: Value) -> Reading[bool]:
        """Read to the value's closing tag. A tag is part of the value unless what follows confirms it."""
        jail, tags, spelling = self.jail, self.tags, self.spelling
        padded = yield from jail.accept(markers(tags.padding))
        closers = {tags.value_close, tags.padding + tags.value_close}
        followers = (spelling.key_open, *(spelling.call_close[:1] or spelling.frame_ends))
        slips = {gap + follower for follower in followers for gap in ("", "\n", "\n\n" if padded else "")}
        if tags.cdata and (yield from jail.accept(markers(CDATA_OPEN))):
            closers, slips = {CDATA_CLOSE + tags.value_close}, set()
        wanted = markers(*sorted(closers | slips), *spelling.openers)
        # After an opener, tags in the value quote the format. Otherwise they mean a missed closer.
        quotes_format = missed_closer = False
        while found := (yield from jail.until(wanted, value.write)):
            if found in closers:
                if (yield from self._closes(found, may_be_doubled=not quotes_format)):
                    return True
            elif found in slips:
                if (yield from jail.lookahead(self._shows_missing_closer(found))):
                    self.out.slip()
                    return True
            elif (yield from jail.lookahead(self._is_next_call(missed_closer))):
                return False
            if found in spelling.openers or found.endswith(spelling.key_open):
                quotes_format = True
            elif not quotes_format:
                missed_closer = True
            value.write(jail.take(len(found)))
        return False

    def _closes(self, closer: str, may_be_doubled: bool) -> Reading[bool]:
        """Read the closer if the next argument or the call's end follows it."""
        jail, follows = self.jail, self.spelling.after_value
        with jail as start:
            jail.take(len(closer))
            doubled = may_be_doubled and (yield from jail.skip_doubles(self.tags.value_close))
            yield from jail.spaces()
            if (
                (yield from jail.peek(follows))
                or jail.ends_within(follows)
                or (yield from jail.lookahead(self._is_new_key()))
            ):
                if doubled:
                    self.out.slip()
                return True
            jail.rewind(start)
        return False

    def _shows_missing_closer(self, found: str) -> Reading[bool]:
        """Return whether the value's closer is missing: another argument or the call's whole end follows."""
        jail, spelling = self.jail, self.spelling
        jail.take(len(found))
        if found.endswith(spelling.key_open):
            return (yield from self._is_new_key())
        for closer in (*spelling.call_close[1:], *spelling.section_close):
            yield from jail.skip_past(markers(closer))
        yield from jail.spaces()
        if (yield from jail.peek(markers(*spelling.frame_ends, spelling.row.end_of_turn))):
            return True
        if (yield from jail.peek(markers(*spelling.openers))):
            return bool((yield from self.another_call()))
        return (yield from jail.at_normal_end())

    def _is_next_call(self, missed_closer: bool) -> Reading[bool]:
        """Return whether a new call starts here. A value may quote a call, but only one without arguments."""
        jail, spelling = self.jail, self.spelling
        if not (yield from self.another_call()):
            return False
        for marker in spelling.name_close:
            yield from jail.skip_past(markers(marker))
        return missed_closer or bool((yield from jail.skip_to(markers(spelling.key_open))))
