"""Converts arguments from Python's or Gemma's notation to JSON as they arrive. Nothing is evaluated."""

import re
from dataclasses import dataclass

from tailrace_pipeline.text.jail import Jail, Reading, Sink, markers
from tailrace_pipeline.text.json_text import MAX_NAME
from tailrace_pipeline.text.literal_strings import (
    ASSIGNS,
    ORDINARY_QUOTES,
    PYTHON_QUOTES,
    DelimitedStrings,
    python_string,
)
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.values import (
    CONSTANTS,
    NUMBER,
    STRING,
    Schema,
    escaped,
    python_as_json,
    quoted,
)
from tailrace_runtime.formats import Literals

MAX_NUMBER = 256
PLAIN_WORD = re.compile(r"[^=:]+")


@dataclass
class _Container:
    brackets: str  # The container's brackets in JSON.
    schema: Schema
    key: str = ""
    items: int = 0

    def current(self) -> Schema:
        return self.schema.member(self.key) if self.brackets == "{}" else self.schema.element(self.items)


class LiteralArguments:
    """Converts one lexical token at a time, so text that is no literal is passed on too, as broken JSON."""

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
        self.quotes = (syntax.quote, *ORDINARY_QUOTES.strings) if syntax.quote else PYTHON_QUOTES
        self.openers, self.closers = "{[" + syntax.open, "}]" + syntax.close
        self.delimited = DelimitedStrings(jail, out, spelling, syntax, self._lists) if syntax.quote else None
        # If calls have no opener, only the next call's name shows that the previous call was left open.
        self.next_call = markers(*(() if spelling.call_open else (name + syntax.open for name in offered)))
        self.containers: list[_Container] = []
        self.at_key = True

    def read(self) -> Reading[None]:
        jail, emit = self.jail, self.out.arguments
        wanted = markers(*self.openers, *self.closers, ",", *ASSIGNS, *self.quotes, *self.ends)
        if not (yield from jail.skip_to(markers(self.syntax.open))):
            emit("{}")
            return
        last = ""  # The previous token's kind. A comma is held back, since JSON forbids trailing commas.
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(wanted)
            if self.delimited and found == "=":
                if last == "key":
                    self.out.slip()
                else:
                    found = ""  # This `=` begins a word.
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
            if found == "," or found in ASSIGNS:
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
        """Read a key or a value. If two are adjacent, insert the punctuation that the model left out."""
        if last == "key":
            self.out.slip()
            self._punctuation(":")
        elif last == "value" and (self.delimited or not found):
            self.out.slip()
            self.out.arguments(", ")
            self._punctuation(",")
        kind = "key" if self.at_key else "value"
        if found in self.quotes:
            yield from self._string(found)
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
                self.delimited or not (yield from self.jail.lookahead(self._is_set()))
            )
            container = _Container("{}" if is_object else "[]", self.containers[-1].current())
        self.out.arguments(container.brackets[0])
        self.containers.append(container)
        self.at_key = container.brackets == "{}"

    def _is_set(self) -> Reading[bool]:
        """Return whether Python's braces hold a set, which they do if no colon follows the first item."""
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
        """Read an unquoted word. Return False if it is neither a key nor a value."""
        jail, out, container = self.jail, self.out, self.containers[-1]
        assigns = ASSIGNS if self.at_key else ()
        others = (self.syntax.quote,) if self.syntax.quote else ('"', "'", "\n")
        wanted = markers(*self.openers, *self.closers, ",", *assigns, *others, *self.ends)
        found = yield from jail.until(wanted, out.untyped.append)
        if found == "=" and self.delimited and (yield from jail.lookahead(self._key_goes_on())):
            found = yield from jail.until(markers(":"), out.untyped.append)
        written = "".join(out.untyped)
        word = written.strip()
        lacks_opener = (
            self.delimited is not None
            and found == self.syntax.quote
            and not self.at_key
            and (yield from jail.lookahead(self.delimited.closes(found, container.brackets == "{}")))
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

    def _key_goes_on(self) -> Reading[bool]:
        """Return whether a `=` is part of Gemma's unquoted key: the key is unknown, and a colon follows."""
        if self._lists("".join(self.out.untyped).strip()):
            return False
        wanted = markers(*self.openers, *self.closers, ",", ":", *self.quotes, *self.ends)
        yield from self.jail.phrase(wanted, MAX_NAME)
        return (yield from self.jail.peek(wanted)) == ":"

    def _may_be_string(self, word: str) -> bool:
        types = self.containers[-1].current().types()
        # As a string, the word would swallow another argument whose comma is missing.
        keys = re.findall(rf"\b(\w+)[={re.escape(self.syntax.assign)}]", word)
        if any(self._lists(key[start:]) for key in keys for start in range(min(len(key), MAX_NUMBER))):
            return False
        return "string" in types or (not types and bool(PLAIN_WORD.fullmatch(word)))

    def _string(self, quote: str) -> Reading[None]:
        jail, out, container, is_key = self.jail, self.out, self.containers[-1], self.at_key
        key: list[str] = []

        def write(text: str) -> None:
            out.arguments(text)
            if is_key:
                key.append(text)

        if self.delimited:
            yield from self._delimited_string(self.delimited, quote, write)
        else:
            out.arguments('"')
            if (yield from python_string(jail, jail.take(len(quote)), write)):
                out.arguments('"')
        if is_key:
            container.key = "".join(key).strip('"')

    def _delimited_string(self, strings: DelimitedStrings, quote: str, write: Sink) -> Reading[None]:
        container, types = self.containers[-1], STRING
        in_object = container.brackets == "{}"
        if quote != strings.delimiter:
            self.out.slip()
            if not self.at_key and (
                yield from self.jail.lookahead(strings.begins_with_quotation(quote, in_object))
            ):
                return (yield from strings.read(strings.delimiter, write, STRING, False, in_object))
        elif self.syntax.quotes_any_type and not self.at_key:
            types = container.current().types()
        self.jail.take(len(quote))
        yield from strings.read(quote, write, types, self.at_key, in_object)


def _scalar(word: str) -> str | None:
    if NUMBER.fullmatch(word):
        return word
    if word[:1] in tuple("+-.0123456789") and len(word) < MAX_NUMBER:
        return python_as_json(word)
    return CONSTANTS.get(word.lower())
