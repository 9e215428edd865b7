"""Stop strings, matched in visible content."""

from collections.abc import Sequence

from tailrace_pipeline.text.jail import Hidden, markers


class Stops:
    """Matches stop strings. The match that ends first wins, and on a tie the longest wins."""

    def __init__(self, strings: Sequence[str], include: bool) -> None:
        self.strings = markers(*strings)
        self._include = include
        self.armed = True
        self.match: str | None = None
        self.tail = ""  # The end of the content, if it may begin a stop string.
        self._hidden: list[range] = []  # Where special tokens lie in the tail.

    @property
    def held(self) -> str:
        """Return the text that is held back. Nothing is held if a match would be shown anyway."""
        return "" if self._include else self._visible(self.tail, 0, len(self.tail))

    def feed(self, new: str) -> str:
        """Add content, and return the text that can be shown."""
        old = len(self.tail)
        if type(new) is Hidden:
            # A special token that is in no stop string must not split the visible text around it.
            if not any(new in stop for stop in self.strings.strings):
                return ""
            self._hidden.append(range(old, old + len(new)))
        text = self.tail + new
        start = old if self._include else 0
        if self.armed and (ends := self._matches(text, old)):
            end, self.match = min(ends, key=lambda match: (match[0], -len(match[1])))
            shown = self._visible(text, start, end if self._include else end - len(self.match))
            self.release()
            return shown
        keep = self._first_open_start(text)
        shown = self._visible(text, start, len(text) if self._include else keep)
        self.tail = text[keep:]
        if self._hidden:
            self._hidden = [range(at.start - keep, at.stop - keep) for at in self._hidden if at.stop > keep]
        return shown

    def release(self) -> str:
        held = self.held
        self.tail, self._hidden = "", []
        return held

    def _visible(self, text: str, start: int, end: int) -> str:
        if not self._hidden:
            return text[start:end]
        parts = []
        for token in self._hidden:
            parts.append(text[start : max(min(token.start, end), start)])
            start = max(start, token.stop)
        return "".join(parts) + text[start:end]

    def _matches(self, text: str, old: int) -> list[tuple[int, str]]:
        """Return the matches that end in the new text. Any older match was suppressed by `min_tokens`."""
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self.strings.strings)
        return [(start + len(stop), stop) for start, stop in found if start >= 0]

    def _first_open_start(self, text: str) -> int:
        stops = self.strings
        candidate = stops.next_candidate(text, max(0, len(text) - len(stops.strings[0]) + 1))
        while candidate and stops.at(text, candidate.start(), ended=False) is not None:
            candidate = stops.next_candidate(text, candidate.end())
        return candidate.start() if candidate else len(text)
