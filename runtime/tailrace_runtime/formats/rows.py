"""The dataclasses that describe a format in enough detail to write it and to parse it.

Calls are written as

    section_open + separator.join(calls) + section_close

and each call as

    call_open + ENVELOPE + call_close                                     for `Envelope` arguments
    call_open + name_prefix + NAME + name_suffix + name_close + ARGUMENTS + call_close     otherwise

Where a row has a `frame_open`, each call is a message with a section of its own:

    frame_separator.join(frame_open + section_open + call + section_close + frame_close for each call)

Every literal carries the padding that the model really writes. A reader takes that padding as optional, and
allows any whitespace at a line break and between the parts of `joined`.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# These placeholders stand for the tool's name, the call's number, and an id that the model makes up.
NAME = "{name}"
INDEX = "{index}"
CALL_ID = "{id}"


class _Joined(str):
    parts: tuple[str, ...]


def joined(*parts: str) -> str:
    """Return one literal that is written as given, and read with optional whitespace between its parts."""
    literal = _Joined("".join(parts))
    literal.parts = parts
    return literal


def markers_of(literal: str) -> tuple[str, ...]:
    """Return the markers in a literal, without their padding."""
    parts = literal.parts if isinstance(literal, _Joined) else (literal,)
    return tuple(line.strip() for part in parts for line in part.split("\n") if line.strip())


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """One JSON object holds the name and the arguments. With no `name_key` it is `{"NAME": ARGUMENTS}`."""

    name_key: str | None = "name"
    arguments_key: str = "arguments"
    index_key: str | None = None  # This key comes first, and holds the call's number as a string.
    compact: bool = False  # No space follows a colon or a comma.


@dataclass(frozen=True, kw_only=True)
class Json:
    """The arguments are one JSON object."""


@dataclass(frozen=True, kw_only=True)
class Tagged:
    """Each argument is `key_open + KEY + key_close + padding + VALUE + padding + value_close + gap`.

    Strings are raw and other values are JSON. Where tags state the type, `typed_key_close` gives the
    `key_close` for each JSON type, and the schema is not needed to read a value.
    """

    key_open: str
    key_close: str
    value_close: str
    padding: str = ""
    gap: str = "\n"
    typed_key_close: tuple[tuple[str, str], ...] = ()
    cdata: bool = False  # A value may be wrapped in a CDATA section.
    escaped_attributes: bool = False  # Names and keys write `&` and `"` as `&amp;` and `&quot;`.
    may_omit_value_close: bool = False  # This has no effect, but stored parser fingerprints include it.
    whole: tuple[str, str] | None = None  # An element that holds all the arguments as one JSON object.


@dataclass(frozen=True, kw_only=True)
class Nested:
    """Each argument is `prefix<KEY>VALUE prefix</KEY>`. Objects are child tags and arrays are `item` tags."""

    prefix: str
    item: str = "item"


@dataclass(frozen=True, kw_only=True)
class Literals:
    """The arguments are `open + comma.join(KEY + assign + VALUE) + close`.

    Without a `quote`, values are Python literals. With one they are JSON with bare keys, in which the quote
    stands for `"` and strings have no escapes.
    """

    open: str
    close: str
    assign: str
    comma: str
    quote: str | None = None
    quotes_any_type: bool = False  # The schema says whether a quoted value is a string.


Arguments: TypeAlias = Envelope | Json | Tagged | Nested | Literals


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    name: str
    arguments: Arguments
    aliases: tuple[str, ...] = ()
    lead: str = ""  # Padding between content and the first call.
    section_open: str = ""
    call_open: str = ""
    name_prefix: str = ""
    name_suffix: str = ""
    name_close: str = ""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    frame_open: str = ""
    frame_close: str = ""
    frame_separator: str = ""
    end_of_turn: str = ""  # The text that ends the turn after the last call, if not just the usual token.
    first_index: int = 0
    parallel: bool = True  # False if the model writes one call per turn. Extra calls are still parsed.
    bare: bool = False  # Calls have no marker, so only the name of an offered tool identifies a call.
    call_ids: Literal["opaque", "mistral", "kimi"] = "opaque"
    reasoning: str | None = None  # The reasoning format that frames or wraps everything this family writes.
    ignored: tuple[str, ...] = ()  # Markers that are dropped after a call.
    variants: tuple["ToolFormat", ...] = ()  # Other spellings, which are parsed but never written.
    slips: tuple["ToolFormat", ...] = ()  # Misspellings to parse and count, besides those of `slips.py`.
    signature: tuple[str, ...] = ()  # Strings that together identify a chat template.


@dataclass(frozen=True, kw_only=True)
class Frames:
    """Messages whose header routes the body to reasoning, content or a tool. The prompt opens the first."""

    start: str
    role: str = ""
    fields: tuple[str, ...] = ()  # Markers inside a header. The first one names the channel.
    bodies: tuple[str, ...]  # Markers that end a header.
    ends: tuple[str, ...]  # Markers that end a body.
    reasoning: tuple[str, ...]  # Channels, recipients or body markers that mean reasoning.
    content: tuple[str, ...] = ()  # Recipients that mean content.
    functions: str = ""  # The prefix of a call's recipient. Any other recipient is a built-in tool.
    call_body: str | None = None  # The body marker of a call, in formats whose calls have no recipient.
    names_call: bool = True  # False where the body is a whole call, with a name of its own.


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A turn is `[open + REASONING + close] + answer_open + ANSWER + answer_close`, and any calls."""

    name: str
    open: str
    close: str
    aliases: tuple[str, ...] = ()
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    answer_open: str = ""
    answer_close: str = ""
    ignored: tuple[str, ...] = ()  # Markers that are dropped wherever they stand in content.
    lone_close: bool = False  # The model skips reasoning by starting with the closer.
    splits: bool = True  # If False, `open` is prepended to the output, and all of it is content.
    frames: Frames | None = None
    signature: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.open.strip(), *self.other_opens)

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.close.strip(), *self.other_closes)
