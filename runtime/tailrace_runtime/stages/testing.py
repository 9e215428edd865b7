"""A test kit for stages. It needs no server, and works with any test runner."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tailrace_runtime.stages.chain import Chain
from tailrace_runtime.stages.interface import TEXT_KINDS, Piece, Stage, Verdict
from tailrace_schemas.records.clean import FinishReason


class Result(NamedTuple):
    # Adjacent pieces of one kind are joined.
    pieces: list[Piece]
    finish_reason: FinishReason
    hits: int

    @property
    def content(self) -> str:
        return "".join(text for kind, text in self.pieces if kind == "text")


def _no_answer(question: Any) -> Any:
    raise AssertionError("The stage asks a question, so the check needs `answer`.")


def check_stage(
    new_stage: Callable[[], Stage],
    answer_text: str | Sequence[Piece],
    *,
    answer: Callable[[Any], Any] = _no_answer,
    reason: FinishReason = "stop",
) -> Result:
    """Return what a stage makes of some content, or of a list of pieces.

    Raise `AssertionError` unless the result is the same for every way of cutting the text in two, for single
    characters, and for prompt and late verdicts. Two runs of the same input must also agree call by call, as
    recovery needs. `answer` stands in for the stage's own, and may raise `TimeoutError`.
    """
    whole = _joined([("text", answer_text)] if isinstance(answer_text, str) else answer_text)
    expected = None
    for pieces in _chunkings(whole):
        for are_verdicts_late in (False, True):
            steps, result = _run(new_stage(), pieces, answer, reason, are_verdicts_late)
            again, _ = _run(new_stage(), pieces, answer, reason, are_verdicts_late)
            if steps != again:
                raise AssertionError(
                    f"The stage is not deterministic: {pieces} gave {steps}, and then {again}."
                )
            expected = expected or result
            if result != expected:
                when = ", with late verdicts," if are_verdicts_late else ""
                raise AssertionError(f"Chunking matters: {pieces}{when} gave {result}, and not {expected}.")
    assert expected is not None
    return expected


def _chunkings(whole: list[Piece]) -> Iterator[list[Piece]]:
    yield whole
    yield [(kind, part) for kind, text in whole for part in (text if kind in TEXT_KINDS else [text])]
    for index, (kind, text) in enumerate(whole):
        for cut in range(1, len(text)) if kind in TEXT_KINDS else ():
            yield [*whole[:index], (kind, text[:cut]), (kind, text[cut:]), *whole[index + 1 :]]


def _run(
    stage: Stage,
    pieces: list[Piece],
    answer: Callable[[Any], Any],
    reason: FinishReason,
    are_verdicts_late: bool,
) -> tuple[list[Any], Result]:
    chain, steps, output = Chain([("stage", stage)]), list[Any](), list[Piece]()

    def note(news: list[Piece]) -> None:
        output.extend(news)
        steps.append((news, [question.content for question in chain.questions.values()]))

    def give_verdicts() -> None:
        while questions := list(chain.questions.values()):
            question = questions[-1 if are_verdicts_late else 0]
            try:
                verdict = Verdict(question.number, answer(question.content))
            except TimeoutError:
                verdict = Verdict(question.number, error="timeout")
            note(chain.on_verdict("stage", verdict))

    for piece in pieces:
        note(chain.feed([piece]))
        if not are_verdicts_late:
            give_verdicts()
    note(chain.finish(reason))
    give_verdicts()
    shown = _joined(piece for piece in output if piece[0] != "guard")
    return steps, Result(shown, chain.stopped or reason, chain.hits.total())


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for kind, alike in groupby(pieces, lambda piece: piece[0]):
        run = list(alike)
        joined += [(kind, "".join(text for _, text in run))] if kind in TEXT_KINDS else run
    return joined
