"""Python's and Gemma's notation for arguments, rewritten as JSON while it comes. Nothing is evaluated."""

import re
from dataclasses import dataclass

from tailrace_pipeline.text.jail import Jail, Reading, markers
from tailrace_pipeline.text.literal_strings import PYTHON_QUOTES, DelimitedStrings, python_string
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.values import (
    CONSTANTS,
    NUMBER,
    STRING,
    Schema,
    Value,
    escaped,
    python_as_json,
    quoted,
)
from tailrace_runtime.formats import Literals

MAX_NUMBER = 256
PLAIN_WORD = re.compile(r"[^=:]+")


@dataclass
class _Container:
    brackets: str  # In JSON.
    schema: Schema
    key: str = ""
    items: int = 0

    def current(self) -> Schema:
        return self.schema.member(self.key) if self.brackets == "{}" else self.schema.element(self.items)


class LiteralArguments:
    """Works token by token, so that text which is no literal is passed on too, as broken JSON."""

    def __init__(
        self,
        jail: Jail,
        out: Pieces,
        spelling: Spelling,
        syntax: Literals,
        schema: Schema,
        offered: tuple[str, ...],
    ) -> None:
        self.jail, self.out, self.syntax, self.schema = jail, out, syntax, schema
        self.ends = spelling.ends
        self.quotes = (syntax.quote,) if syntax.quote else PYTHON_QUOTES
        self.openers, self.closers = ("{[", "}]") if syntax.quote else ("{[(", "}])")
        self.delimited = (
            DelimitedStrings(jail, out, spelling, syntax.quote, self._lists) if syntax.quote else None
        )
        # Where a call has no opener, its name is what shows that the one before was left open.
        self.next_call = markers(*(() if spelling.call_open else (name + syntax.open for name in offered)))
        self.containers: list[_Container] = []
        self.at_key = True

    def read(self) -> Reading[None]:
        jail, emit, assigns = self.jail, self.out.arguments, (":", self.syntax.assign)
        wanted = markers(*self.openers, *self.closers, ",", *assigns, *self.quotes, *self.ends)
        if not (yield from jail.skip_to(markers(self.syntax.open))):
            emit("{}")
            return
        last = ""  # The kind of token before. A comma is held back, because JSON has no trailing ones.
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(wanted)
            if not found and last != "assign" and (yield from jail.peek(self.next_call)):
                return
            if found in self.ends or not (yield from jail.next_char()):
                emit("," if last == "comma" else "")
                return
            if found and found in self.closers:
                jail.take(1)
                emit(self.containers.pop().brackets[1])
                if not self.containers:
                    return
                last, self.at_key = "value", False
                continue
            if last == "comma":
                emit(", ")
            if found == "," or found in assigns:
                last = self._punctuation(jail.take(len(found)))
            else:
                last = yield from self._operand(found, last)

    def _punctuation(self, mark: str) -> str:
        container = self.containers[-1]
        if mark != ",":
            self.out.arguments(": ")
            self.at_key = False
            return "assign"
        container.items += 1
        self.at_key = container.brackets == "{}"
        return "comma"

    def _operand(self, found: str, last: str) -> Reading[str]:
        """A key or a value. Where two meet, the mark between them was left out."""
        if last == "key":
            self.out.slip()
            self._punctuation(":")
        elif last == "value" and (self.delimited or not found):
            self.out.slip()
            self.out.arguments(", ")
            self._punctuation(",")
        kind = "key" if self.at_key else "value"
        if found in self.quotes:
            yield from self._string(self.jail.take(len(found)))
        elif not found:
            is_whole = yield from self._word()
            return kind if is_whole else "broken"
        else:
            yield from self._open(self.jail.take(1))
            return "opener"
        return kind

    def _open(self, opener: str) -> Reading[None]:
        if not self.containers:
            container = _Container("{}", self.schema)
        else:
            is_object = opener == "{" and (
                self.delimited or not (yield from self.jail.looking(self._is_set()))
            )
            container = _Container("{}" if is_object else "[]", self.containers[-1].current())
        self.out.arguments(container.brackets[0])
        self.containers.append(container)
        self.at_key = container.brackets == "{}"

    def _is_set(self) -> Reading[bool]:
        """Python's braces hold one, if no colon follows their first item."""
        jail = self.jail
        yield from jail.spaces()
        if opener := (yield from jail.accept(markers(*PYTHON_QUOTES))):
            yield from python_string(jail, opener, len)
        elif (yield from jail.peek(markers("}"))):
            return False
        yield from jail.phrase(markers(*":=,}(", *self.ends), MAX_NUMBER)
        return bool((yield from jail.peek(markers(*",}("))))

    def _lists(self, key: str) -> bool:
        return any(container.schema.lists(key) for container in self.containers)

    def _word(self) -> Reading[bool]:
        """False if it is neither a key nor a value."""
        jail, out, container = self.jail, self.out, self.containers[-1]
        assigns = (":", self.syntax.assign) if self.at_key else ()
        others = (self.syntax.quote,) if self.syntax.quote else ('"', "'", "\n")
        wanted = markers(*self.openers, *self.closers, ",", *assigns, *others, *self.ends)
        found = yield from jail.until(wanted, out.untyped.append)
        written = "".join(out.untyped)
        word = written.strip()
        lacks_opener = (
            self.delimited is not None
            and found == self.syntax.quote
            and not self.at_key
            and (yield from jail.looking(self.delimited.closes(container.brackets == "{}")))
        )
        out.untyped.clear()
        if self.at_key:
            container.key = word
            out.arguments(quoted(word) if found else '"' + escaped(word))
            return bool(found)
        if lacks_opener:
            jail.take(len(found))
            out.arguments(quoted(written))
        elif literal := _scalar(word):
            out.arguments(literal)
            return True
        elif found and found in f",\n{self.closers}" and self._may_be_string(word):
            out.arguments(quoted(word))
            # One well-known template writes Python's strings without quotes, and its models follow it.
            if not self.delimited and container.current().types() == STRING:
                return True
        else:
            out.arguments(word)
            return False
        out.slip()
        return True

    def _may_be_string(self, word: str) -> bool:
        types = self.containers[-1].current().types()
        # It would hide another argument, whose comma is missing.
        keys = re.findall(rf"(\w+){re.escape(self.syntax.assign)}", word)
        if any(self._lists(key[start:]) for key in keys for start in range(min(len(key), MAX_NUMBER))):
            return False
        return "string" in types or (not types and bool(PLAIN_WORD.fullmatch(word)))

    def _string(self, opener: str) -> Reading[None]:
        out, container = self.out, self.containers[-1]
        if self.delimited:
            typed = self.syntax.quotes_any_type and not self.at_key
            value = Value(out.arguments, out.untyped, container.current().types() if typed else STRING)
            yield from self.delimited.read(value, self.at_key, container.brackets == "{}")
            return
        out.arguments('"')
        key: list[str] = []

        def write(text: str) -> None:
            out.arguments(text)
            if self.at_key:
                key.append(text)

        if (yield from python_string(self.jail, opener, write)):
            out.arguments('"')
        if self.at_key:
            container.key = "".join(key)


def _scalar(word: str) -> str | None:
    if NUMBER.fullmatch(word):
        return word
    if word[:1] in tuple("+-.0123456789") and len(word) < MAX_NUMBER:
        return python_as_json(word)
    return CONSTANTS.get(word.lower())
