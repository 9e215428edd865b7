"""Unwraps a custom tool's input. The model writes {"input": "..."}, and the client gets the bare text."""

import re

from tailrace_runtime.encoding.json_values import loads

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
# The longest stretch of a JSON string that ends neither inside an escape nor between two surrogates.
_COMPLETE = re.compile(
    r"""(?: [^"\\]++
          | \\[^u]
          | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2} | (?=[^\\]|\\[^u]|\\u.{4}) )
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u(?=[0-9a-fA-F]{0,3}[^0-9a-fA-F])
        )*+""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++|\\.', re.DOTALL)


def _unescape(match: re.Match[str]) -> str:
    try:
        return str(loads(f'"{match[0]}"'.encode()))
    except ValueError:
        return match[0]


class CustomInput:
    """Decodes the `input` string as it arrives. Arguments of any other shape are buffered until they end."""

    def __init__(self) -> None:
        self._state = "opening"
        self._held = ""
        self._other: list[str] = []

    def feed(self, piece: str) -> str:
        if self._state == "other":
            self._other.append(piece)
        if self._state in ("other", "closed"):
            return ""
        self._held += piece
        if self._state == "opening":
            if not (opening := _OPENING.match(self._held, 0, _LONGEST_OPENING)):
                if len(self._held) > _LONGEST_OPENING:
                    self._state = "other"
                return ""
            self._state, self._held = "string", self._held[opening.end() :]
        complete = _COMPLETE.match(self._held)
        assert complete is not None
        self._held = self._held[complete.end() :]
        if self._held.startswith('"'):
            self._state, self._held = "closed", ""
        return _ESCAPES.sub(_unescape, complete[0])

    def finish(self) -> str:
        written = self._held + "".join(self._other)
        if self._state in ("string", "closed"):
            return written
        try:
            arguments = loads(written.encode(), lenient=True)
        except ValueError:
            return written
        if isinstance(arguments, dict):
            values = [arguments["input"]] if "input" in arguments else list(arguments.values())
            if len(values) == 1 and isinstance(values[0], str):
                return values[0]
        return written
