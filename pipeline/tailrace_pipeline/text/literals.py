"""Python's and Gemma's notation for arguments, rewritten as JSON while it comes. Nothing is evaluated."""

import re

from tailrace_pipeline.text.jail import Jail, Reading, markers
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

PYTHON_QUOTES = tuple(prefix + quote for prefix in ("", "r") for quote in ('"', "'", '"""', "'''"))
SIMPLE_ESCAPES = dict(zip("\n\\'\"abfnrtv", ["", *"\\'\"\a\b\f\n\r\t\v"], strict=True))
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
HEX, OCTAL, CHARACTER_NAME = re.compile("[0-9a-fA-F]*"), re.compile("[0-7]*"), re.compile(r"[{\w -]*")
MAX_NUMBER = 256


class LiteralArguments:
    """Works token by token, so that text which is no literal is passed on too, as broken JSON."""

    def __init__(self, jail: Jail, out: Pieces, spelling: Spelling, syntax: Literals, schema: Schema) -> None:
        self.jail, self.out, self.syntax, self.schema = jail, out, syntax, schema
        self.ends = spelling.ends
        self.quotes = (syntax.quote,) if syntax.quote else PYTHON_QUOTES
        self.closers: list[str] = []  # In JSON, for each open container.
        self.at_key = True
        self.key = ""

    def read(self) -> Reading[None]:
        jail, emit = self.jail, self.out.arguments
        openers = "{[" if self.syntax.quote else "{[("
        closers = "}]" if self.syntax.quote else "}])"
        wanted = markers(*openers, *closers, ",", ":", self.syntax.assign, *self.quotes, *self.ends)
        if not (yield from jail.skip_to(markers(self.syntax.open))):
            emit("{}")
            return
        comma = False  # Held back, because JSON has no trailing commas.
        while True:
            yield from jail.spaces()
            found = yield from jail.peek(wanted)
            if found in self.ends or not (yield from jail.next_char()):
                emit("," * comma)
                return
            if found and found in closers:
                jail.take(1)
                emit(self.closers.pop())
                if not self.closers:
                    return
                comma = False
                continue
            emit(", " * comma)
            comma = found == ","
            if found in self.quotes:
                yield from self._string(jail.take(len(found)))
            elif not found:
                yield from self._word(openers + closers + ",")
            elif jail.take(len(found)) in openers:
                brackets = "{}" if found == "{" or not self.closers else "[]"
                emit(brackets[0])
                self.closers.append(brackets[1])
                self.at_key = brackets == "{}"
            else:
                emit("" if comma else ": ")
                self.at_key = comma and self.closers[-1] == "}"

    def _types(self) -> frozenset[str]:
        """Only whole arguments are looked up in the schema."""
        return (
            self.schema.member(self.key).types()
            if len(self.closers) == 1 and not self.at_key
            else frozenset()
        )

    def _word(self, punctuation: str) -> Reading[None]:
        jail, out = self.jail, self.out
        assigns = (":", self.syntax.assign) if self.at_key else ()
        quotes = (self.syntax.quote,) if self.syntax.quote else ('"', "'")
        found = yield from jail.until(
            markers(*punctuation, *assigns, *quotes, *self.ends), out.untyped.append
        )
        word = "".join(out.untyped).strip()
        out.untyped.clear()
        if self.at_key:
            self.key = word
            out.arguments(quoted(word) if found else '"' + escaped(word))
        elif literal := _scalar(word):
            out.arguments(literal)
        else:
            # One well-known template writes strings without quotes, and its models follow it.
            is_string = found in (",", self.syntax.close) and self._types() == STRING
            out.arguments(quoted(word) if is_string else word)

    def _string(self, opener: str) -> Reading[None]:
        jail, out = self.jail, self.out
        value = Value(out.arguments, out.untyped, self._types() if self.syntax.quotes_any_type else STRING)
        quote = self.syntax.quote or opener.removeprefix("r")
        wanted = markers(quote) if self.syntax.quote else markers(quote, "\\")
        while (found := (yield from jail.until(wanted, value.write))) == "\\":
            jail.take(1)
            if quote == opener:
                out.arguments((yield from _escape(jail)))
            else:
                value.write("\\" + jail.take(len((yield from jail.next_char()))))
        jail.take(len(found))
        value.close() if found else value.cut()


def _scalar(word: str) -> str | None:
    if NUMBER.fullmatch(word):
        return word
    if word[:1] in tuple("+-.0123456789") and len(word) < MAX_NUMBER:
        return python_as_json(word)
    return CONSTANTS.get(word.lower())


def _escape(jail: Jail) -> Reading[str]:
    """What follows a backslash, as it stands in a JSON string. Python keeps an unknown escape as written."""
    if digits := (yield from jail.run(OCTAL, 3)):
        return escaped(chr(int(digits, 8)))
    written = jail.take(len((yield from jail.next_char())))
    if written in SIMPLE_ESCAPES:
        return escaped(SIMPLE_ESCAPES[written])
    if written in HEX_DIGITS:
        written += yield from jail.run(HEX, HEX_DIGITS[written])
    elif written == "N":
        written += yield from jail.run(CHARACTER_NAME, 100)
        written += yield from jail.accept(markers("}"))
    else:
        return escaped("\\" + written)
    decoded = python_as_json(f'"\\{written}"')
    return decoded[1:-1] if decoded else escaped("\\" + written)
