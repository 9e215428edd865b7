"""The strings of Python's and Gemma's notation, read from just behind their opening quote."""

import re
import sys
from collections.abc import Callable

from tailrace_pipeline.text.jail import Jail, Reading, Sink, markers
from tailrace_pipeline.text.json_text import MAX_NAME
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.tagged import KEY, MAX_TAG
from tailrace_pipeline.text.values import Value, escaped, python_as_json

PYTHON_QUOTES = tuple(prefix + quote for prefix in ("", *"rRub") for quote in ('"', "'", '"""', "'''"))
SIMPLE_ESCAPES = dict(zip("\n\\'\"abfnrtv", ["", *"\\'\"\a\b\f\n\r\t\v"], strict=True))
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
HEX, OCTAL, CHARACTER_NAME = re.compile("[0-9a-fA-F]*"), re.compile("[0-7]*"), re.compile(r"[{\w -]*")
COLON = markers(":")


def python_string(jail: Jail, opener: str, write: Sink) -> Reading[bool]:
    """Writes its text as it stands in a JSON string. Neighbours are one string. False if it is cut off."""
    while opener:
        quote = opener.lstrip("rRub")
        wanted = markers(quote, "\\")
        while (found := (yield from jail.until(wanted, lambda text: write(escaped(text))))) == "\\":
            jail.take(1)
            if opener[0] in "rR":
                write(escaped("\\" + jail.take(len((yield from jail.next_char())))))
            else:
                write((yield from _escape(jail)))
        if not jail.take(len(found)):
            return False
        opener = jail.take(len((yield from jail.skip_to(markers(*PYTHON_QUOTES)))))
    return True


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


class DelimitedStrings:
    """One token both opens and closes them, so only what follows it shows which it does."""

    def __init__(
        self, jail: Jail, out: Pieces, spelling: Spelling, quote: str, is_listed: Callable[[str], bool]
    ) -> None:
        self.jail, self.out, self.quote, self.is_listed = jail, out, quote, is_listed
        self.after_value = markers(",", "}", "]", *spelling.ends)
        self.call_ends = tuple("}" + closer for closer in spelling.call_close)

    def read(self, value: Value, is_key: bool, in_object: bool) -> Reading[None]:
        jail = self.jail
        wanted = markers(self.quote, ",", *self.call_ends)
        while found := (yield from jail.until(wanted, value.write)):
            if found == self.quote:
                closes = is_key or (yield from jail.looking(self.closes(in_object)))
                jail.take(len(found))
                if closes:
                    return value.close()
                value.write('"')
                self.out.slip()
            elif (yield from jail.looking(self._was_left_open(found))):
                self.out.slip()
                return value.close()
            else:
                value.write(jail.take(1))
        return value.cut()

    def closes(self, in_object: bool) -> Reading[bool]:
        """Reads a delimiter. It ends a value if the notation goes on after it, and else is a quote."""
        jail = self.jail
        jail.take(len(self.quote))
        yield from jail.spaces()
        if jail.only_begins(self.after_value):
            return True
        if not (found := (yield from jail.accept(self.after_value))):
            return jail.only_begins(self.after_value) or (yield from self._is_member())
        if found != "," or not in_object:
            return True
        key = yield from jail.phrase(markers(":", self.quote, *self.after_value.strings), MAX_NAME)
        if key is None or not (yield from jail.peek(markers(self.quote))):
            return True
        return not key.strip() or self.is_listed(key.strip())

    def _is_member(self) -> Reading[bool]:
        """Reads a key and its colon: one that the schema lists, or any whose value is a string."""
        jail = self.jail
        key = yield from jail.run(KEY, MAX_NAME)
        if not (key and (yield from jail.accept(COLON))):
            return False
        return self.is_listed(key) or bool((yield from jail.peek(markers(self.quote))))

    def _was_left_open(self, found: str) -> Reading[bool]:
        """Another member or the call's end stands here. It is real if the next delimiter closes no string."""
        jail = self.jail
        jail.take(len(found))
        if found == "," and not (yield from self._is_member()):
            return False
        wanted = markers(self.quote, *self.call_ends)
        if (yield from jail.phrase(wanted, MAX_TAG if found == "," else sys.maxsize)) is None:
            return (yield from jail.at_normal_end())
        if (next_found := (yield from jail.peek(wanted))) == self.quote:
            return not (yield from self.closes(in_object=True))
        return found != "," or (yield from self._was_left_open(next_found))
