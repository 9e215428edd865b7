"""Converts arguments from nested tags to JSON as they arrive."""

from dataclasses import dataclass, field

from tailrace_pipeline.text.jail import Jail, Reading, Sink, markers
from tailrace_pipeline.text.json_text import MAX_NAME
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.values import STRING, Schema, Value, quoted
from tailrace_runtime.formats import Nested

MAX_DEPTH = 64
MAX_LOOK_AHEAD = 4096
_EMPTY = (("array", "[]"), ("object", "{}"), ("null", "null"))


@dataclass
class _Parent:
    """An element whose children are being read. The outermost is the call, and has no tag."""

    tag: str
    schema: Schema
    emit: Sink
    brackets: str = "{}"
    written: int = 0
    # The JSON of children that are held back, since a later child with the same tag would make them a list.
    waiting: dict[str, list[str]] = field(default_factory=dict)

    def begin_child(self, key: str) -> None:
        self.emit(", " if self.written else self.brackets[0])
        if self.brackets == "{}":
            self.emit(quoted(key) + ": ")
        self.written += 1

    def write_waiting(self) -> None:
        for key, values in self.waiting.items():
            self.begin_child(key)
            is_list = len(values) > 1 or "array" in self.schema.member(key).types()
            self.emit(f"[{', '.join(values)}]" if is_list else values[0])


class NestedArguments:
    """Uses the schema to type the leaves, and to tell an array from an object."""

    def __init__(self, jail: Jail, out: Pieces, spelling: Spelling, tags: Nested) -> None:
        self.jail, self.out, self.spelling, self.tags = jail, out, spelling, tags
        self.opening, self.closing = tags.prefix + "<", tags.prefix + "</"
        self.any_tag = markers(self.opening, self.closing)
        self.parents: list[_Parent] = []

    def read(self, schema: Schema) -> Reading[bool]:
        return self._children(_Parent("", schema, self.out.arguments))

    def _children(self, parent: _Parent) -> Reading[bool]:
        """Read up to the parent's closing tag. Return False if the arguments are cut off."""
        jail, is_whole, has_text = self.jail, False, False
        self.parents.append(parent)
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(self.any_tag)
            key = (yield from jail.lookahead(self._tag())) if found else None
            if key is not None and (yield from self._ends_parent(found, key)):
                is_whole = True
                break
            if found == self.opening and key is not None:
                if not (yield from self._child(parent, key)):
                    break
            elif jail.ends_within(markers(*self.spelling.closers)) and not (jail.cut or parent.tag):
                is_whole = True
                break
            elif jail.ends_within(self.any_tag) or (found and key is None and jail.ended):
                jail.take(len(jail.text) - jail.position)
                break
            else:
                # This text belongs to no key, so it is passed on, and the arguments are broken.
                parent.emit(jail.take(len(found)))
                yield from jail.until(self.any_tag, parent.emit)
                has_text = True
        self.parents.pop()
        parent.write_waiting()
        if is_whole and (parent.written or not has_text):
            parent.emit(parent.brackets[1] if parent.written else parent.brackets)
        return is_whole

    def _tag(self) -> Reading[str | None]:
        """Read a tag, and return the text inside it."""
        yield from self.jail.accept(self.any_tag)
        text = yield from self.jail.phrase(markers(">", *self.any_tag.strings), MAX_NAME)
        return text if text is not None and (yield from self.jail.accept(markers(">"))) else None

    def _ends_parent(self, found: str, key: str) -> Reading[bool]:
        """Return whether the tag ends the parent: it is its closer, or belongs to an outer element."""
        *outer, parent = self.parents
        if found == self.opening and parent.schema.lists(key):
            return False
        if (yield from self.jail.peek(markers(*self.spelling.closers, *self.spelling.openers))):
            return True
        if found == self.closing:
            return any(key == each.tag for each in self.parents)
        if key == self.tags.item:
            return bool(parent.schema.keys()) and any(each.brackets == "[]" for each in outer)
        if parent.brackets == "[]":
            return True
        is_outer_key = any(each.schema.lists(key) for each in outer)
        return is_outer_key and not (yield from self.jail.lookahead(self._closes_later(parent)))

    def _closes_later(self, parent: _Parent) -> Reading[bool]:
        """Look ahead for the parent's closer, which alone ends an object that shares a key with the call."""
        closer = f"{self.closing}{parent.tag}>"
        wanted = markers(closer, *self.spelling.closers)
        yield from self.jail.phrase(wanted, MAX_LOOK_AHEAD)
        return (yield from self.jail.peek(wanted)) not in self.spelling.closers

    def _child(self, parent: _Parent, key: str) -> Reading[bool]:
        jail, schema = self.jail, parent.schema
        yield from self._tag()
        is_first_item = key == self.tags.item and parent.tag and not (parent.written or parent.waiting)
        if is_first_item and not schema.lists(key) and schema.types() & {"object", "array"} != {"object"}:
            parent.brackets = "[]"
        inner = schema.member(key) if parent.brackets == "{}" else schema.element(parent.written)
        if (
            key != self.tags.item
            and not inner.lists(key)
            and (yield from jail.skip_doubles(f"{self.opening}{key}>"))
        ):
            self.out.slip()
        if parent.brackets == "[]" or not (yield from jail.lookahead(self._may_repeat(parent, inner))):
            parent.begin_child(key)
            return (yield from self._element(key, inner, parent.emit))
        parts: list[str] = []
        is_whole = yield from self._element(key, inner.element(0), parts.append)
        if inner.types() or key in parent.waiting:
            self.out.slip()
        parent.waiting.setdefault(key, []).append("".join(parts))
        return is_whole

    def _may_repeat(self, parent: _Parent, schema: Schema) -> Reading[bool]:
        """Return whether the tag may repeat: an expected list is not begun, or a nested value is untyped."""
        if not (types := schema.types()):
            return bool(parent.tag)
        if "array" not in types or types - {"array", "null"}:
            return False
        yield from self.jail.spaces()
        whole_value = markers("[", "(", "null", "None", self.closing, f"{self.opening}{self.tags.item}>")
        return not (yield from self.jail.peek(whole_value))

    def _element(self, key: str, schema: Schema, emit: Sink) -> Reading[bool]:
        jail, types, closer = self.jail, schema.types(), f"{self.closing}{key}>"
        found = "" if types == STRING else (yield from jail.lookahead(jail.skip_to(self.any_tag)))
        empty = next((text for kind, text in _EMPTY if kind in types and "string" not in types), None)
        if found == self.opening and len(self.parents) <= MAX_DEPTH:
            if not (yield from self._children(_Parent(key, schema, emit))):
                return False
        elif found == self.closing and empty:
            yield from jail.spaces()
            emit(empty)
        else:
            value = Value(emit, self.out.untyped, types)
            if not (yield from jail.until(self.any_tag, value.write)):
                value.cut()
                return False
            value.close()
        is_closed = yield from jail.accept(markers(closer))
        # A repeated closer belongs to the parent, if the parent has the same tag.
        if not is_closed or (self.parents[-1].tag != key and (yield from jail.skip_doubles(closer))):
            self.out.slip()
        return True
