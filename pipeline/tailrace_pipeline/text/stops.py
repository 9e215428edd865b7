"""Stop strings, matched in visible content."""

from collections.abc import Sequence

from tailrace_pipeline.text.jail import markers


class Stops:
    """The match that ends first wins, and on a tie the longest."""

    def __init__(self, strings: Sequence[str], include: bool) -> None:
        self.strings = markers(*strings)
        self._include = include
        self.armed = True
        self.match: str | None = None
        self.tail = ""  # The end of the content, where that may begin a stop string.

    @property
    def held(self) -> str:
        """A match that would be shown anyway needs no holding back."""
        return "" if self._include else self.tail

    def feed(self, new: str) -> str:
        """Returns the text that can be shown."""
        old = len(self.tail)
        text = self.tail + new
        shown = old if self._include else 0
        if self.armed and (ends := self._matches(text, old)):
            end, self.match = min(ends, key=lambda match: (match[0], -len(match[1])))
            self.tail = ""
            return text[shown : end if self._include else end - len(self.match)]
        keep = self._first_open_start(text)
        self.tail = text[keep:]
        return text[shown:] if self._include else text[:keep]

    def release(self) -> str:
        held, self.tail = self.held, ""
        return held

    def _matches(self, text: str, old: int) -> list[tuple[int, str]]:
        """Only those that end in the new text: an older one was held off."""
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self.strings.strings)
        return [(start + len(stop), stop) for start, stop in found if start >= 0]

    def _first_open_start(self, text: str) -> int:
        stops = self.strings
        candidate = stops.next_candidate(text, max(0, len(text) - len(stops.strings[0]) + 1))
        while candidate and stops.at(text, candidate.start(), ended=False) is not None:
            candidate = stops.next_candidate(text, candidate.end())
        return candidate.start() if candidate else len(text)
