"""Arguments with a tag each and raw text for values, rewritten as JSON while they come."""

import re

from tailrace_pipeline.text.json_text import MAX_NAME, OPEN, json_arguments, json_value
from tailrace_pipeline.text.output import Output
from tailrace_pipeline.text.reader import Reader, Reading, markers
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.values import NON_STRINGS, STRING, Schema, Value, escaped, quoted
from tailrace_runtime.formats import Nested, Tagged, markers_of

MAX_TAG = 4 * MAX_NAME
MAX_DEPTH = 64
ATTRIBUTE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^\s"']+))(.*)""", re.DOTALL)
STATED_TYPE = re.compile(r"""\b(?:string|type)=["']?(\w+)""")
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
TAG_END = markers(">")


def attribute(text: str, escapes: bool) -> tuple[str, str]:
    """The value that the text begins with, and the rest."""
    if not (match := ATTRIBUTE.match(text)):
        return "", text
    value = match[1] or match[2] or match[3] or ""
    return (value.replace("&quot;", '"').replace("&amp;", "&") if escapes else value), match[4]


class TaggedArguments:
    def __init__(self, reader: Reader, out: Output, spelling: Spelling, tags: Tagged, schema: Schema) -> None:
        self.reader, self.out, self.spelling, self.tags, self.schema = reader, out, spelling, tags, schema
        self.seen: set[str] = set()

    def read(self) -> Reading[None]:
        reader, out, spelling = self.reader, self.out, self.spelling
        yield from reader.spaces()
        if (yield from self._as_one_object()):
            return
        wanted, no_arguments = markers(spelling.key_open, *spelling.ends), "{}"
        while True:
            yield from reader.spaces()
            found = yield from reader.peek(wanted)
            if found == spelling.key_open:
                if not (yield from self._argument()):
                    return
            elif found or reader.only_begins(markers(*spelling.closers)):
                # A normal stop after a whole argument counts as the closer.
                if found or not reader.cut:
                    out.arguments("}" if self.seen else no_arguments)
                return
            elif (yield from reader.until(wanted, out.arguments)):
                no_arguments = ""
            else:
                return

    def _as_one_object(self) -> Reading[bool]:
        reader, whole = self.reader, self.tags.whole
        if whole and (yield from reader.accept(markers(whole[0]))):
            tag_end = markers(markers_of(self.tags.key_close)[-1])
            yield from reader.phrase(tag_end, MAX_TAG)
            yield from reader.accept(tag_end)
            yield from reader.spaces()
            yield from json_value(reader, self.out.arguments, (whole[1], *self.spelling.ends))
            reader.take(len((yield from reader.skip_to(markers(whole[1])))))
            return True
        if not (yield from reader.peek(OPEN)):
            return False
        yield from json_arguments(reader, self.out, self.spelling)
        return True

    def _argument(self) -> Reading[bool]:
        """False if the arguments break off in it."""
        reader, out = self.reader, self.out
        reader.take(len(self.spelling.key_open))
        out.arguments(", " if self.seen else "{")
        if (found := (yield from self._key())) is None:
            return False
        key, types = found
        self.seen.add(key)
        out.arguments(quoted(key) + ": ")
        value = Value(out.arguments, out.untyped, types)
        closed = yield from self._value(value)
        value.close() if closed else value.cut()
        return closed

    def _key(self) -> Reading[tuple[str, frozenset[str]] | None]:
        reader, tags = self.reader, self.tags
        closers = markers_of(tags.key_close)
        is_attribute = tags.key_open.endswith('"')
        tag_end = closers[-1].removeprefix('"')
        with reader as start:
            text = yield from reader.phrase(markers(tag_end, *self.spelling.closers), MAX_TAG)
            if text is None or not (yield from reader.accept(markers(tag_end))):
                length = reader.offset - start
                reader.rewind(start)
                written = reader.take(length).partition(closers[0])[0].lstrip("\"'")
                self.out.arguments('"' + escaped(written))
                return None
        if not is_attribute:
            key = text.partition(closers[0])[0].strip()
            return key, self.schema.member(key).types()
        key, rest = attribute(text, tags.escaped_attributes)
        if tags.typed_key_close and (stated := STATED_TYPE.search(rest)):
            return key, STRING if stated[1].lower() in ("true", "string") else NON_STRINGS
        return key, self.schema.member(key).types()

    def _value(self, value: Value) -> Reading[bool]:
        """Reads to the value's closing tag. A tag that the rest does not bear out is part of the value."""
        reader, tags, spelling = self.reader, self.tags, self.spelling
        padded = yield from reader.accept(markers(tags.padding))
        closers = {tags.value_close, tags.padding + tags.value_close}
        if tags.cdata and (yield from reader.accept(markers(CDATA_OPEN))):
            closers = {CDATA_CLOSE + tags.value_close}
        slips = list(spelling.call_close[:1])
        if tags.may_omit_value_close:
            slips.append(spelling.key_open)
        slips = [gap + slip for slip in slips for gap in (("\n",) if padded else ("\n", ""))]
        wanted = markers(*sorted(closers), *slips)
        while found := (yield from reader.until(wanted, value.write)):
            with reader as start:
                reader.take(len(found))
                if found in closers:
                    yield from reader.spaces()
                    if (yield from reader.peek(spelling.after_value)) or reader.only_begins(
                        spelling.after_value
                    ):
                        return True
                    slipped = False
                else:
                    slipped = yield from self._shows_slip(found)
                reader.rewind(start)
            if slipped:
                return True
            value.write(reader.take(len(found)))
        return False

    def _shows_slip(self, found: str) -> Reading[bool]:
        """The closing tag was left out if another property of the tool follows, or the call's whole end."""
        reader, spelling = self.reader, self.spelling
        if found.endswith(spelling.key_open):
            key = yield from reader.phrase(markers(self.tags.key_close, "\n"), MAX_NAME)
            return key is not None and key not in self.seen and self.schema.lists(key)
        for closer in (*spelling.call_close[1:], *spelling.section_close):
            reader.take(len((yield from reader.skip_to(markers(closer)))))
        yield from reader.spaces()
        if self.tags.may_omit_value_close and (yield from reader.peek(markers(*spelling.openers))):
            return True
        return not (yield from reader.next_char()) and not reader.cut


class NestedArguments:
    """The schema types the leaves, and tells an array from an object."""

    def __init__(self, reader: Reader, out: Output, spelling: Spelling, tags: Nested) -> None:
        self.reader, self.out, self.spelling, self.tags = reader, out, spelling, tags
        self.opening, self.closing = tags.prefix + "<", tags.prefix + "</"
        self.any_tag = markers(self.opening, self.closing)

    def read(self, schema: Schema, depth: int = 0) -> Reading[bool]:
        """Reads children up to their parent's closing tag. False if the arguments break off."""
        reader, out, count, brackets, empty = self.reader, self.out, 0, "{}", "{}"
        while True:
            yield from reader.spaces()
            found = yield from reader.peek(self.any_tag)
            if found != self.opening:
                if found or (reader.only_begins(self.any_tag) and not reader.cut and depth == 0):
                    out.arguments(brackets[1] if count else empty)
                    return True
                if not (yield from reader.until(self.any_tag, out.arguments)):
                    return False
                empty = ""
                continue
            reader.take(len(found))
            if (key := (yield from reader.phrase(TAG_END, MAX_NAME))) is None:
                return False
            reader.take(1)
            if not count and depth and key == self.tags.item and not schema.lists(key):
                brackets = "{}" if schema.types() & {"object", "array"} == {"object"} else "[]"
            out.arguments((", " if count else brackets[0]) + (quoted(key) + ": " if brackets == "{}" else ""))
            inner = schema.member(key) if brackets == "{}" else schema.element(count)
            count += 1
            if not (yield from self._child(f"{self.closing}{key}>", inner, depth)):
                return False

    def _child(self, closer: str, schema: Schema, depth: int) -> Reading[bool]:
        reader, out, types = self.reader, self.out, schema.types()
        with reader as start:
            found = "" if types == STRING else (yield from reader.skip_to(self.any_tag))
            reader.rewind(start)
        empty = next((text for kind, text in _EMPTY if kind in types and "string" not in types), None)
        if found == self.opening and depth < MAX_DEPTH:
            if not (yield from self.read(schema, depth + 1)):
                return False
        elif found == self.closing and empty:
            yield from reader.spaces()
            out.arguments(empty)
        else:
            value = Value(out.arguments, out.untyped, types)
            if not (yield from reader.until(markers(closer, *self.spelling.closers), value.write)):
                value.cut()
                return False
            value.close()
        yield from reader.accept(markers(closer))
        return True


_EMPTY = (("array", "[]"), ("object", "{}"), ("null", "null"))
