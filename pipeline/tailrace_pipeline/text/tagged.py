"""Arguments with a tag each and raw text for values, rewritten as JSON while they come."""

import re

from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.json_text import MAX_NAME, OPEN, json_arguments, json_value
from tailrace_pipeline.text.pieces import Pieces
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
    def __init__(self, jail: Jail, out: Pieces, spelling: Spelling, tags: Tagged, schema: Schema) -> None:
        self.jail, self.out, self.spelling, self.tags, self.schema = jail, out, spelling, tags, schema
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
            if found == spelling.key_open:
                if not (yield from self._argument()):
                    return
            elif found or jail.only_begins(markers(*spelling.closers)):
                # A normal stop after a whole argument counts as the closer.
                if found or not jail.cut:
                    out.arguments("}" if self.seen else no_arguments)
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
            jail.take(len((yield from jail.skip_to(markers(whole[1])))))
            return True
        if not (yield from jail.peek(OPEN)):
            return False
        yield from json_arguments(jail, self.out, self.spelling)
        return True

    def _argument(self) -> Reading[bool]:
        """False if the arguments break off in it."""
        jail, out = self.jail, self.out
        jail.take(len(self.spelling.key_open))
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
        jail, tags = self.jail, self.tags
        closers = markers_of(tags.key_close)
        is_attribute = tags.key_open.endswith('"')
        tag_end = closers[-1].removeprefix('"')
        with jail as start:
            text = yield from jail.phrase(markers(tag_end, *self.spelling.closers), MAX_TAG)
            if text is None or not (yield from jail.accept(markers(tag_end))):
                length = jail.offset - start
                jail.rewind(start)
                written = jail.take(length).partition(closers[0])[0].lstrip("\"'")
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
        jail, tags, spelling = self.jail, self.tags, self.spelling
        padded = yield from jail.accept(markers(tags.padding))
        closers = {tags.value_close, tags.padding + tags.value_close}
        if tags.cdata and (yield from jail.accept(markers(CDATA_OPEN))):
            closers = {CDATA_CLOSE + tags.value_close}
        slips = list(spelling.call_close[:1])
        if tags.may_omit_value_close:
            slips.append(spelling.key_open)
        slips = [gap + slip for slip in slips for gap in (("\n",) if padded else ("\n", ""))]
        wanted = markers(*sorted(closers), *slips)
        while found := (yield from jail.until(wanted, value.write)):
            with jail as start:
                jail.take(len(found))
                if found in closers:
                    yield from jail.spaces()
                    if (yield from jail.peek(spelling.after_value)) or jail.only_begins(spelling.after_value):
                        return True
                    slipped = False
                else:
                    slipped = yield from self._shows_slip(found)
                jail.rewind(start)
            if slipped:
                return True
            value.write(jail.take(len(found)))
        return False

    def _shows_slip(self, found: str) -> Reading[bool]:
        """The closing tag was left out if another property of the tool follows, or the call's whole end."""
        jail, spelling = self.jail, self.spelling
        if found.endswith(spelling.key_open):
            key = yield from jail.phrase(markers(self.tags.key_close, "\n"), MAX_NAME)
            return key is not None and key not in self.seen and self.schema.lists(key)
        for closer in (*spelling.call_close[1:], *spelling.section_close):
            jail.take(len((yield from jail.skip_to(markers(closer)))))
        yield from jail.spaces()
        if self.tags.may_omit_value_close and (yield from jail.peek(markers(*spelling.openers))):
            return True
        return not (yield from jail.next_char()) and not jail.cut


class NestedArguments:
    """The schema types the leaves, and tells an array from an object."""

    def __init__(self, jail: Jail, out: Pieces, spelling: Spelling, tags: Nested) -> None:
        self.jail, self.out, self.spelling, self.tags = jail, out, spelling, tags
        self.opening, self.closing = tags.prefix + "<", tags.prefix + "</"
        self.any_tag = markers(self.opening, self.closing)

    def read(self, schema: Schema, depth: int = 0) -> Reading[bool]:
        """Reads children up to their parent's closing tag. False if the arguments break off."""
        jail, out, count, brackets, empty = self.jail, self.out, 0, "{}", "{}"
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(self.any_tag)
            if found != self.opening:
                if found or (jail.only_begins(self.any_tag) and not jail.cut and depth == 0):
                    out.arguments(brackets[1] if count else empty)
                    return True
                if not (yield from jail.until(self.any_tag, out.arguments)):
                    return False
                empty = ""
                continue
            jail.take(len(found))
            if (key := (yield from jail.phrase(TAG_END, MAX_NAME))) is None:
                return False
            jail.take(1)
            if not count and depth and key == self.tags.item and not schema.lists(key):
                brackets = "{}" if schema.types() & {"object", "array"} == {"object"} else "[]"
            out.arguments((", " if count else brackets[0]) + (quoted(key) + ": " if brackets == "{}" else ""))
            inner = schema.member(key) if brackets == "{}" else schema.element(count)
            count += 1
            if not (yield from self._child(f"{self.closing}{key}>", inner, depth)):
                return False

    def _child(self, closer: str, schema: Schema, depth: int) -> Reading[bool]:
        jail, out, types = self.jail, self.out, schema.types()
        with jail as start:
            found = "" if types == STRING else (yield from jail.skip_to(self.any_tag))
            jail.rewind(start)
        empty = next((text for kind, text in _EMPTY if kind in types and "string" not in types), None)
        if found == self.opening and depth < MAX_DEPTH:
            if not (yield from self.read(schema, depth + 1)):
                return False
        elif found == self.closing and empty:
            yield from jail.spaces()
            out.arguments(empty)
        else:
            value = Value(out.arguments, out.untyped, types)
            if not (yield from jail.until(markers(closer, *self.spelling.closers), value.write)):
                value.cut()
                return False
            value.close()
        yield from jail.accept(markers(closer))
        return True


_EMPTY = (("array", "[]"), ("object", "{}"), ("null", "null"))
