"""Plays a recording through the pipeline's own core."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tailrace.recordings.files import LoadedRecording, RecordingFiles
from tailrace.recordings.format import Recording
from tailrace.recordings.verdicts import ask_now
from tailrace.recordings.vocabularies import JoinedVocabularies
from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.core.stream import Stream
from tailrace_pipeline.text import Vocabulary
from tailrace_runtime.encoding.records import BadRecord, encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.stages import Verdict
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.guards import REQUESTED, Guarding, GuardRules

BATCH_CHARACTERS = 2 << 20


class Player:
    def __init__(self, recording: Recording, vocabulary: Vocabulary, *, asks: bool = False) -> None:
        """With `asks`, a stage's question that has no recorded verdict is asked now. Otherwise it fails."""
        self._asks = asks
        self.recording, self.vocabulary = recording, vocabulary
        self.events: list[Event] = []
        # The stream was still open when its recorded tokens ended.
        self.ran_out = False
        rules = _compiled(encode(recording.guards.model_dump())) if recording.guards else None
        self._lane = LaneState(lambda _: vocabulary, lambda _: rules)
        self.apply(recording.opened.model_dump())

    @property
    def stream(self) -> Stream | None:
        """Return the stream, or None once it has ended."""
        return self._lane.streams.get(self.recording.opened.id)

    def apply(self, entry: dict[str, Any]) -> list[Event]:
        self._lane.apply(entry)
        out, before = self._lane.out, len(self.events)
        for rows in out.events.values():
            self.events += [row[2:] for row in rows]
            rows.clear()
        # If the recording ends with an error, this entry failed the live stream too, and is not damage.
        if out.problems and not any(kind == "error" for _, kind, _ in self.recording.events[-1:]):
            raise BadRecord(f"a {entry['type']!r:.40} entry cannot be played ({out.problems[0]})")
        return self.events[before:]

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield entries until the stream has ended. The caller must apply each before taking the next.

        A stop string ends a stream before its engine does. Without that stop, the tokens just run out.
        """
        t = self.recording.opened.t
        for entry in self.recording.lane_entries():
            if not self.stream:
                return
            t = max(t, entry["t"])
            yield entry
        yield from self._missing_verdicts(t)
        if stream := self.stream:
            self.ran_out = True
            *ends, cancel = closing_entries(stream, t)
            yield from ends
            yield from self._missing_verdicts(t)
            yield cancel

    def _missing_verdicts(self, t: float) -> Iterator[dict[str, Any]]:
        while (stream := self.stream) and (questions := stream.questions(1)):
            choice, question = questions[0]
            if self._asks and question.rule != REQUESTED:
                verdict = ask_now(question)
            else:
                verdict = Verdict(question.number, error="the recording has no verdict")
            yield question.entry(verdict, stream.id, choice, t).model_dump()

    def play(self) -> list[Event]:
        for entry in self.entries():
            self.apply(entry)
        return self.events


@lru_cache(maxsize=16)
def _compiled(rules: bytes) -> RuleSet:
    try:
        return RuleSet(GuardRules.model_validate_json(rules))
    except UserError as error:
        raise BadRecord(str(error)) from None


def with_other_guards(recording: Recording, rules: RuleSet) -> None:
    """Give the stream all output rules of a guards file. Only an unchanged rule keeps its verdicts."""
    opened, tried = recording.opened, rules.for_trial()
    recorded = recording.guards.rules if recording.guards else []
    same = {REQUESTED, *(rule.name for rule in tried.rules if rule in recorded)}
    recording.entries = [
        entry
        for entry in recording.entries
        if isinstance(entry, tuple) or entry.type != "verdict" or getattr(entry, "rule", None) in same
    ]
    changes = {"rules_hash": tried.content_hash(), "rules": [rule.name for rule in tried.rules]}
    recording.guards, opened.guarding = tried, (opened.guarding or Guarding()).model_copy(update=changes)


def closing_entries(stream: Stream, t: float) -> list[dict[str, Any]]:
    """Return entries that end the stream as a token limit would, and do nothing if it has ended."""
    where = {"t": t, "id": stream.id, "attempt": stream.attempt}
    ends = [
        {"type": "ended", **where, "choice": choice.index, "position": len(choice.tokens), "reason": "length"}
        for choice in stream.choices
    ]
    return [*ends, {"type": "cancelled", "t": t, "id": stream.id, "reason": "recording_ended"}]


def with_vocabularies(
    streams: Iterable[LoadedRecording], files: RecordingFiles
) -> Iterator[tuple[LoadedRecording, Vocabulary]]:
    for batch in _batches(streams):
        joined = JoinedVocabularies()
        indexes = [joined.add(found.recording) for found in batch]
        loaded: dict[int, Vocabulary] = {}
        for found, index in zip(batch, indexes, strict=True):
            try:
                if index not in loaded:
                    loaded[index] = Vocabulary.from_subset(joined.subsets[index])
            except ValueError as error:
                files.report(found.where, error)
            else:
                yield found, loaded[index]


def _batches(streams: Iterable[LoadedRecording]) -> Iterator[list[LoadedRecording]]:
    batch, size = [], 0
    for found in streams:
        batch.append(found)
        if (size := size + found.size) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
