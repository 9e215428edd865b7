"""Reads strings in Python's and Gemma's notation, starting just after the opening quote."""

import re
import sys
from collections.abc import Callable

from tailrace_pipeline.text.jail import Jail, Reading, Sink, markers
from tailrace_pipeline.text.json_text import MAX_NAME
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling
from tailrace_pipeline.text.tagged import KEY, MAX_TAG
from tailrace_pipeline.text.values import Value, escaped, python_as_json
from tailrace_runtime.formats import Literals

PYTHON_QUOTES = tuple(prefix + quote for prefix in ("", *"rRub") for quote in ('"', "'", '"""', "'''"))
SIMPLE_ESCAPES = dict(zip("\n\\'\"abfnrtv", ["", *"\\'\"\a\b\f\n\r\t\v"], strict=True))
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
HEX, OCTAL, CHARACTER_NAME = re.compile("[0-9a-fA-F]*"), re.compile("[0-7]*"), re.compile(r"[{\w -]*")
ORDINARY_QUOTES, SLASH = markers('"', "'", '"""', "'''"), markers("/")
ASSIGNS = (":", "=")
# A string in ordinary quotes is held back this far, in case its first words are a quotation.
MAX_QUOTATION = 64
MAX_INNER_QUOTES = 8


def python_string(jail: Jail, opener: str, write: Sink) -> Reading[bool]:
    """Write the string JSON-escaped, joining adjacent literals. Return False if it is cut off."""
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
        opener = yield from jail.skip_past(markers(*PYTHON_QUOTES))
    return True


def _escape(jail: Jail) -> Reading[str]:
    """Read what follows a backslash, and return it JSON-escaped. Unknown escapes stay, as in Python."""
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
    """Reads Gemma's strings, which stand between two delimiter tokens or, by a slip, in ordinary quotes.

    The same mark opens a string, closes it and may stand inside it, so only what follows shows which it does.
    """

    def __init__(
        self, jail: Jail, out: Pieces, spelling: Spelling, syntax: Literals, is_listed: Callable[[str], bool]
    ) -> None:
        assert syntax.quote
        self.jail, self.out, self.delimiter, self.is_listed = jail, out, syntax.quote, is_listed
        self.after_value = markers(",", "}", "]", syntax.close, *spelling.ends)
        self.call_ends = tuple(syntax.close + closer for closer in spelling.call_close)

    def read(
        self, quote: str, emit: Sink, types: frozenset[str], is_key: bool, in_object: bool
    ) -> Reading[None]:
        """Write the string as JSON. Only strings in ordinary quotes have escapes."""
        jail, value, followers = self.jail, Value(emit, self.out.untyped, types), (",", *self.call_ends)
        others = ['"' + follower for follower in followers] if quote == self.delimiter else ["\\"]
        wanted = markers(quote, self.delimiter, *followers, *others)
        inner_quotes = 0

        def write(text: str) -> None:
            nonlocal inner_quotes
            inner_quotes += text.count('"')
            value.write(text)

        while found := (yield from jail.until(wanted, write)):
            if found == "\\":
                jail.take(1)
                emit((yield from jail.accept(SLASH)) or (yield from _escape(jail)))
            elif found in (quote, self.delimiter):
                closes = is_key or (yield from jail.lookahead(self.closes(found, in_object)))
                jail.take(len(found) if closes or found == self.delimiter else 1)
                if closes:
                    return value.close()
                write('"' if found == self.delimiter else quote[0])
                self.out.slip()
            # An ordinary quote stands in for the closing delimiter only if it pairs with no other.
            elif (found in followers or inner_quotes % 2 == 0) and (
                yield from jail.lookahead(self._was_left_open(quote, found))
            ):
                jail.take(found.startswith('"'))
                self.out.slip()
                return value.close()
            else:
                write(jail.take(1))
        return value.cut()

    def closes(self, quote: str, in_object: bool) -> Reading[bool]:
        """Read a quote, and return whether it closes the value, as it does if the notation continues."""
        jail = self.jail
        jail.take(len(quote))
        yield from jail.spaces()
        if jail.ends_within(self.after_value):
            return True
        if not (found := (yield from jail.accept(self.after_value))):
            return jail.ends_within(self.after_value) or (yield from self._is_member())
        if found != "," or not in_object or (yield from jail.skip_to(ORDINARY_QUOTES)):
            return True
        quotes = markers(quote, self.delimiter)
        key = yield from jail.phrase(markers(*ASSIGNS, *quotes.strings, *self.after_value.strings), MAX_NAME)
        if key is None or not (yield from jail.peek(quotes)):
            return True
        return not key.strip() or self.is_listed(key.strip())

    def begins_with_quotation(self, quote: str, in_object: bool) -> Reading[bool]:
        """Read a value that starts with an ordinary quote, and return whether that quote is part of the text.

        The quote is text if more text follows its matching quote, and a delimiter then closes the value.
        """
        self.jail.take(len(quote))
        start, limit = self.jail.offset, MAX_QUOTATION
        for _ in range(MAX_INNER_QUOTES):
            found = yield from self._next_quote(quote, start + limit - self.jail.offset)
            if not found or found in self.call_ends:
                return False
            if (yield from self.jail.lookahead(self.closes(found, in_object))):
                return found == self.delimiter and limit > MAX_QUOTATION
            self.jail.take(len(found))
            limit = MAX_TAG if found == quote else limit
        return False

    def _next_quote(self, quote: str, limit: int) -> Reading[str]:
        """Read up to an unescaped quote or the call's end, and return the marker that was found."""
        jail, end = self.jail, self.jail.offset + limit
        escapes = () if quote == self.delimiter else ("\\\\", "\\" + quote[0])
        wanted = markers(quote, self.delimiter, *self.call_ends, *escapes)
        while (yield from jail.phrase(wanted, end - jail.offset)) is not None:
            if (found := (yield from jail.peek(wanted))) not in escapes:
                return found
            jail.take(len(found))
        return ""

    def _is_member(self) -> Reading[bool]:
        """Read a key and its colon. Return whether the schema lists the key, or its value is a string."""
        jail = self.jail
        quote = yield from jail.skip_past(ORDINARY_QUOTES)
        key = yield from jail.run(KEY, MAX_NAME)
        yield from jail.accept(markers(quote))
        if not (key and (yield from jail.accept(markers(*ASSIGNS)))):
            return False
        return self.is_listed(key) or bool((yield from jail.peek(markers(self.delimiter))))

    def _was_left_open(self, quote: str, found: str) -> Reading[bool]:
        """Return whether the member or call end at `found` is real: the next quote closes no string."""
        jail, is_comma = self.jail, found.endswith(",")
        jail.take(len(found))
        if is_comma and not (yield from jail.lookahead(self._is_member())):
            return False
        if not (next_found := (yield from self._next_quote(quote, MAX_TAG if is_comma else sys.maxsize))):
            return (yield from jail.at_normal_end())
        if next_found not in self.call_ends:
            return not (yield from self.closes(next_found, in_object=True))
        return not is_comma or (yield from self._was_left_open(quote, next_found))
