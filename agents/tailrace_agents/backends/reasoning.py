"""Reads from an output's text whether its reasoning is open. Engines need that only now and then."""

from tailrace_runtime.formats import ReasoningFormat


def after_opener(row: ReasoningFormat, output: str) -> str | None:
    """None unless the output begins with an opener."""
    text = output.lstrip().removeprefix(row.frames.start if row.frames else "")
    return next((text.removeprefix(opener) for opener in row.openers if text.startswith(opener)), None)


def closers(row: ReasoningFormat) -> tuple[str, ...]:
    return (*row.frames.ends, row.frames.start) if row.frames else row.closers


def after_closer(row: ReasoningFormat, reasoning: str) -> str | None:
    """None while it is open."""
    ends = [reasoning.index(closer) + len(closer) for closer in closers(row) if closer in reasoning]
    return reasoning[min(ends) :] if ends else None


def begun_of(marker: str, text: str) -> int:
    """How many characters of the marker stand at the text's end."""
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
