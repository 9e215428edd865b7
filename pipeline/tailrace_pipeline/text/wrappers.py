"""Unwraps arguments that a model has put into one parameter, such as `input`, which the tool lacks."""

import json
import re

from tailrace_pipeline.text.values import Schema, is_json_object, object_keys, typed
from tailrace_runtime.encoding.json_values import is_well_formed

WRAPPER_KEYS = ("arguments", "input", "parameters", "args", "params")
# The key and the start of its value must lie within this many characters.
MAX_OPENING = 64
# Layout is whitespace, which is escaped where the wrapper's value is a JSON string.
LAYOUT = re.compile(r"\s|\\[nrt]|\\$")
ONLY_MEMBER = re.compile(r"[^:]*:(.*)}\s*", re.DOTALL)


def wrapper_keys(schema: Schema) -> tuple[str, ...]:
    """Return the possible wrapper keys: none if the tool takes any keys, and never its own parameters."""
    if not schema.has_properties():
        return ()
    return tuple(key for key in WRAPPER_KEYS if not (schema.lists(key) or schema.requires(key)))


class Unwrapper:
    """Filters one call's arguments as JSON text. It holds them back only while they may be wrapped.

    The `opening` is `{` or `{"`. It is passed on at once, so only arguments that begin with it are unwrapped.
    """

    def __init__(self, schema: Schema, opening: str) -> None:
        self.held: list[str] = []
        self.unwrapped = False
        self._schema, self._opening = schema, opening
        self._due = opening  # This much of the opening has yet to come.
        self._starts = tuple(
            f'{{"{key}":{value}'.removeprefix(opening) for key in schema.wrappers for value in ("{", '"{')
        )
        self._waits_for_end = False

    def feed(self, text: str) -> str:
        """Add argument text, and return the text that can be passed on."""
        if not self._starts:
            return text
        rest = text
        while self._due and (rest := rest.lstrip()).startswith(self._due[0]):
            rest, self._due = rest[1:], self._due[1:]
        if not rest:
            return text
        self.held.append(rest)
        passed = text[: len(text) - len(rest)]
        if not self._waits_for_end and (self._due or not self._may_be_wrapped()):
            return passed + self._release()
        return passed

    def end(self) -> str:
        """Return the held text, without its wrapper if the wrapper holds only the tool's own parameters."""
        held = self._release()
        member = ONLY_MEMBER.fullmatch(held) if self._waits_for_end else None
        if not (member and (inner := _object_in(member[1].strip()))):
            return held
        keys = object_keys(inner)
        if not all(map(self._schema.lists, keys)) or (not keys and self._opening != "{"):
            return held
        self.unwrapped = True
        return inner[1:].lstrip().removeprefix(self._opening[1:])

    def _may_be_wrapped(self) -> bool:
        written = "".join(self.held)[:MAX_OPENING]
        compact = LAYOUT.sub("", written)
        self._waits_for_end = compact.startswith(self._starts)
        is_undecided = len(written) < MAX_OPENING and any(start.startswith(compact) for start in self._starts)
        return self._waits_for_end or is_undecided

    def _release(self) -> str:
        held, self.held, self._starts = "".join(self.held), [], ()
        return held


def _object_in(value: str) -> str | None:
    """Return the JSON text of an object, which may be encoded inside a JSON string."""
    if not value.startswith('"'):
        return value if is_json_object(value) else None
    try:
        text = json.loads(value)
    except ValueError:
        return None
    return typed(text, frozenset({"object"})) if is_well_formed(text) else None
