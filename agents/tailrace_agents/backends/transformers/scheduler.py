"""The model's thread. Each step prefills a little, then gives every running sequence a token."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace_agents.backends.base import Refusal, RunningChoice
from tailrace_agents.backends.common import engine_failure
from tailrace_agents.backends.transformers.model import CausalModel, PaddedCaches
from tailrace_agents.backends.transformers.sequence import Sequence
from tailrace_agents.model_files.folders import first_line
from tailrace_schemas.tokens import Failure, TokenLogprobs

log = logging.getLogger(__name__)

# Prompt tokens per step: how long a newcomer holds up the running streams.
_PREFILL_ON_CPU = 256
_PREFILL_ON_GPU = 4096


@dataclass(slots=True)
class Report:
    generation: RunningChoice
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    finish: Literal["stop", "length"] | None = None
    failure: Failure | None = None


@dataclass(eq=False)
class _Group:
    """Sequences that go through the model together, one per row of the batch."""

    batch: PaddedCaches
    sequences: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        model: CausalModel,
        max_running: int,
        stepped: Callable[[list[Report]], object],
        crashed: Callable[[BaseException], object],
    ) -> None:
        self._model, self._max_running = model, max_running
        self._stepped, self._crashed = stepped, crashed
        self._prefill_tokens = _PREFILL_ON_CPU if model.device.type == "cpu" else _PREFILL_ON_GPU
        self._inbox: queue.SimpleQueue[list[Sequence]] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._waiting: list[Sequence] = []
        self._prefilling: _Group | None = None
        self._groups: list[_Group] = []
        self._reports: list[Report] = []

    def start(self) -> None:
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        self._inbox.put(sequences)

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self._inbox.put([])
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            self._model.use_this_thread()
            while not self._stopping:
                self._receive()
                self._decode()
                self._prefill()
                reports, self._reports = self._reports, []
                if not self._stopping:
                    self._stepped(reports)
        except Exception as error:
            if not self._stopping:
                self._crashed(error)

    def _receive(self) -> None:
        if not (self._waiting or self._prefilling or self._groups):
            self._waiting += self._inbox.get()
        while not self._inbox.empty():
            self._waiting += self._inbox.get()
        alive = (sequence for sequence in self._waiting if not sequence.done)
        self._waiting = sorted(alive, key=lambda sequence: sequence.generation.job.priority)

    def _decode(self) -> None:
        for group in list(self._groups):
            rows = [row for row, sequence in enumerate(group.sequences) if not sequence.done]
            if not rows:
                self._groups.remove(group)
                continue
            try:
                if len(rows) < len(group.sequences):
                    group.sequences = [group.sequences[row] for row in rows]
                    group.batch.keep(rows)
                logits = group.batch.forward([sequence.tokens[-1:] for sequence in group.sequences])
            except Exception as error:
                self._recover(group, error)
                continue
            for sequence, row in zip(group.sequences, logits, strict=True):
                self._sample(sequence, row)

    def _prefill(self) -> None:
        budget = self._prefill_tokens
        while budget > 0 and (group := self._prefilling or self._admit()):
            self._prefilling = None
            (sequence,) = group.sequences
            if sequence.done:
                continue
            # Whole chunks only, so that a prompt's arithmetic does not depend on what else is running.
            chunk = sequence.tokens[group.batch.length : group.batch.length + self._prefill_tokens]
            budget -= len(chunk)
            try:
                logits = group.batch.forward([chunk])
            except Exception as error:
                self._recover(group, error)
                continue
            if group.batch.length < len(sequence.tokens):
                self._prefilling = group
                continue
            self._sample(sequence, logits[0])
            if not sequence.done:
                self._join(group)

    def _admit(self) -> _Group | None:
        if self._waiting and sum(len(group.sequences) for group in self._groups) < self._max_running:
            return _Group(PaddedCaches(self._model), [self._waiting.pop(0)])
        return None

    def _join(self, newcomer: _Group) -> None:
        if self._model.can_batch and not newcomer.sequences[0].alone:
            for group in self._groups:
                if not group.sequences[0].alone and _fits(group, newcomer):
                    group.sequences += newcomer.sequences
                    try:
                        group.batch.extend(newcomer.batch)
                    except Exception as error:
                        self._recover(group, error)
                    return
        self._groups.append(newcomer)

    def _sample(self, sequence: Sequence, logits: Any) -> None:
        report = Report(sequence.generation)
        try:
            report.token, report.logprobs, report.finish = sequence.advance(logits)
        except Refusal as refusal:
            report.failure = refusal.failure
        except Exception as error:
            log.exception("Sampling failed.")
            report.failure = engine_failure(f"Sampling failed: {first_line(error)}.")
        if report.finish or report.failure:
            sequence.done = True
        self._reports.append(report)

    def _recover(self, group: _Group, error: Exception) -> None:
        """The cache is spoilt. Its sequences start again one by one, so that only a culprit fails."""
        log.warning("The model failed on %d streams: %s.", len(group.sequences), first_line(error))
        if group in self._groups:
            self._groups.remove(group)
        group.batch.cache = None
        self._model.check()  # If this fails too, the device is lost, and so is the engine.
        for sequence in group.sequences:
            if len(group.sequences) > 1:
                sequence.alone = True
                self._waiting.insert(0, sequence)
            else:
                failure = engine_failure(f"The model failed: {first_line(error)}.")
                self._reports.append(Report(sequence.generation, failure=failure))


def _fits(group: _Group, newcomer: _Group) -> bool:
    """Padding costs memory and time, so a very long prompt does not join short ones, nor the reverse."""
    shorter, longer = sorted((group.batch.length, newcomer.batch.length))
    return longer <= 2 * shorter + 1024
