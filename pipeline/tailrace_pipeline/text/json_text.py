"""Passes JSON on unchanged, and parses it only far enough to find its end."""

import json
from dataclasses import dataclass

from tailrace_pipeline.text.jail import Jail, Reading, Sink, markers
from tailrace_pipeline.text.pieces import Pieces
from tailrace_pipeline.text.spelling import Spelling, tags_among
from tailrace_pipeline.text.values import is_json_object
from tailrace_runtime.encoding.json_values import is_well_formed
from tailrace_runtime.formats import Envelope

MAX_NAME = 256
ARGUMENT_KEYS = ("arguments", "parameters", "args")
IN_STRING = markers('"', '\\"', "\\\\")
SHORT_STRING_END = markers('"', "\n")
QUOTE, COLON, COMMA, OPEN, CLOSE = (markers(character) for character in '":,{}')
PUNCTUATION = markers(*',:{}[]"')


def json_value(jail: Jail, sink: Sink, ends: tuple[str, ...], visible: bool = False) -> Reading[bool]:
    """Pass on one value. Return False if the stream's end, or one of `ends` outside a string, cuts it off."""
    outside = markers(*'"{}[]', *ends)
    wanted, depth = markers(",", *outside.strings), 0
    while True:
        found = yield from jail.until(wanted, sink, visible)
        if len(found) != 1:
            return False
        if depth == 0 and found in ",}]":
            return True
        sink(jail.take(1))
        wanted = outside
        if found == '"':
            if not (yield from _rest_of_string(jail, sink, ends, visible)):
                return False
        else:
            depth += 1 if found in "{[" else -1
        if depth == 0:
            return True


def _rest_of_string(jail: Jail, sink: Sink, ends: tuple[str, ...], visible: bool) -> Reading[bool]:
    """Return whether the string is closed. In an answer, which is `visible`, no marker ends a string."""
    wanted = IN_STRING if visible else markers(*IN_STRING.strings, *tags_among(ends))
    while (found := (yield from jail.until(wanted, sink, visible))) != '"':
        if not found:
            return False
        if found not in IN_STRING.strings and (yield from jail.lookahead(_next_quote_opens(jail))):
            return False
        sink(jail.take(len(found) if found in IN_STRING.strings else 1))
    sink(jail.take(1))
    return True


def _next_quote_opens(jail: Jail) -> Reading[bool]:
    """Return whether the next quote opens another call's string. In JSON, no letter follows a string."""
    if (yield from jail.phrase(IN_STRING, MAX_NAME)) is None or not (yield from jail.accept(QUOTE)):
        return False
    return (yield from jail.next_char()).isalpha()


def json_arguments(jail: Jail, out: Pieces, spelling: Spelling) -> Reading[None]:
    """Read JSON arguments that follow a header and have no envelope."""
    yield from jail.spaces()
    ends = markers(*spelling.json_ends)
    if (yield from jail.peek(ends)) or not (yield from jail.next_char()):
        if not (jail.cut and jail.position == len(jail.text)):
            out.arguments("{}")
        return
    is_object = yield from jail.peek(OPEN)
    if not (yield from json_value(jail, out.arguments, spelling.json_ends)) or not spelling.closers:
        return
    # If the braces balance too early, as in `{"a": 1}, "b": 2}`, the rest is broken arguments, not content.
    if not is_object or (yield from jail.skip_to(PUNCTUATION)):
        yield from jail.until(ends, out.arguments)


@dataclass
class CallHead:
    """The part of a call that has been read by the time that its name is known."""

    name: str
    arguments: str | None = None  # Arguments that the model wrote before the name.
    at_arguments: bool = False
    ended_by: str = ""  # The marker that was read last, if the arguments follow it.
    slipped: bool = False


def _short_string(jail: Jail) -> Reading[str | None]:
    if not (yield from jail.accept(QUOTE)):
        return None
    raw = yield from jail.phrase(SHORT_STRING_END, MAX_NAME)
    if raw is None or not (yield from jail.accept(QUOTE)):
        return None
    try:
        text: str = json.loads(f'"{raw}"')
    except ValueError:
        return None
    return text if is_well_formed(text) else None


def _key(jail: Jail) -> Reading[str | None]:
    key = yield from _short_string(jail)
    if key is None or not (yield from jail.skip_past(COLON)):
        return None
    yield from jail.spaces()
    return key


def envelope_head(
    jail: Jail, spelling: Spelling, envelope: Envelope, offered: tuple[str, ...] | None
) -> Reading[CallHead | None]:
    """Read an envelope up to its name. With `offered`, give up at the first sign of a plain JSON answer."""
    if not (yield from jail.accept(OPEN)):
        return None
    name_keys = ("name", envelope.name_key)
    argument_keys = (*ARGUMENT_KEYS, envelope.arguments_key)
    keys = (*name_keys, *argument_keys, "type", "id", envelope.index_key) if envelope.name_key else offered
    likely = markers(*(f'"{key}"' for key in keys or () if key))
    name = arguments = None
    while True:
        yield from jail.spaces()
        if offered is not None and not (yield from jail.peek(likely)):
            return None
        if not (key := (yield from _key(jail))):
            return None
        if envelope.name_key is None or (name and key in argument_keys):
            return CallHead(name or key, at_arguments=True)
        if key in name_keys:
            if offered is not None and not (yield from jail.peek(markers(*(f'"{n}"' for n in offered)))):
                return None
            if not (name := (yield from _short_string(jail))):
                return None
            if offered is None or arguments is not None:
                return CallHead(name, arguments)
        else:
            parts: list[str] = []
            if not (yield from json_value(jail, parts.append, spelling.json_ends)):
                return None
            if key in argument_keys:
                arguments = "".join(parts)
        yield from jail.spaces()
        yield from jail.accept(COMMA)


def envelope_rest(
    jail: Jail, out: Pieces, spelling: Spelling, envelope: Envelope, head: CallHead
) -> Reading[None]:
    ends, written, whole = spelling.json_ends, head.at_arguments or head.arguments is not None, True
    if head.arguments is not None:
        out.arguments(_unwrapped(head.arguments))
    elif head.at_arguments:
        whole = yield from _envelope_arguments(jail, out, ends)
    while whole and (found := (yield from jail.skip_to(PUNCTUATION))) in (",", '"'):
        if found == ",":
            jail.take(1)
            continue
        with jail as start:
            if (key := (yield from _key(jail))) is None and (yield from jail.next_char()):
                jail.rewind(start)
        if key is None:
            break
        if not written and key in (*ARGUMENT_KEYS, envelope.arguments_key):
            written, whole = True, (yield from _envelope_arguments(jail, out, ends))
        else:
            whole = yield from json_value(jail, len, ends)
    if not written:
        if (yield from jail.skip_to(markers("}", *ends))):
            out.arguments("{}")
        else:
            yield from jail.spaces()
            yield from jail.until(markers(*ends), out.arguments)
    # Models often close one brace too many.
    while (yield from jail.skip_to(CLOSE)):
        jail.take(1)


def _envelope_arguments(jail: Jail, out: Pieces, ends: tuple[str, ...]) -> Reading[bool]:
    if (yield from jail.next_char()) not in ('"', "n"):
        return (yield from json_value(jail, out.arguments, ends))
    whole = yield from json_value(jail, out.untyped.append, ends)
    out.arguments(_unwrapped("".join(out.untyped)))
    out.untyped.clear()
    return whole


def _unwrapped(arguments: str) -> str:
    """Normalise arguments. Some models write null for none, or put them in a string as the API does."""
    if arguments.strip() in ("null", '""'):
        return "{}"
    try:
        inner = json.loads(arguments) if arguments.startswith('"') else ""
    except ValueError:
        return arguments
    return inner if is_json_object(inner) and is_well_formed(inner) else arguments
