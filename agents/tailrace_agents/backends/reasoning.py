"""Decides from an output's text whether its reasoning is open. Engines need this only occasionally."""

from tailrace_runtime.formats import ReasoningFormat


def after_opener(row: ReasoningFormat, output: str) -> str | None:
    """Return the text after the opener, or None if the output does not begin with one."""
    text = output.lstrip().removeprefix(row.frames.start if row.frames else "")
    return next((text.removeprefix(opener) for opener in row.openers if text.startswith(opener)), None)


def closers(row: ReasoningFormat) -> tuple[str, ...]:
    return (*row.frames.ends, row.frames.start) if row.frames else row.closers


def after_closer(row: ReasoningFormat, reasoning: str) -> str | None:
    """Return the text after the first closer, or None while the reasoning is open."""
    ends = [reasoning.index(closer) + len(closer) for closer in closers(row) if closer in reasoning]
    return reasoning[min(ends) :] if ends else None


def partial_marker_length(marker: str, text: str) -> int:
    """Return the length of the incomplete marker at the end of the text, or 0."""
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
