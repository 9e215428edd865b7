"""The model's thread. Each step prefills a little, then gives every running sequence a token."""

import logging
from typing import Any

import torch

from tailrace_agents.backends.common import engine_failure
from tailrace_agents.backends.transformers.groups import Group, expected_length
from tailrace_agents.backends.transformers.model import CausalModel, PaddedCaches
from tailrace_agents.backends.transformers.model_thread import ModelThread
from tailrace_agents.backends.transformers.sequence import Sequence
from tailrace_agents.backends.transformers.step import Report, advance, prompt_rows
from tailrace_agents.model_files.folders import first_line

log = logging.getLogger(__name__)

# Prompt tokens per step. This bounds how long a new sequence holds up the running ones.
_PREFILL_ON_CPU = 256
_PREFILL_ON_GPU = 4096
# For a prompt whose logprobs are wanted, each token takes a row of the vocabulary's size.
_PREFILL_WITH_ALL_LOGITS = 256
# After a batch fails, its sequences run apart for this many steps. The number doubles with each failure, so
# that a batch that is too large is seldom retried.
_STEPS_APART = 8


class Scheduler(ModelThread[Sequence]):
    def __init__(self, model: CausalModel, max_running: int) -> None:
        super().__init__()
        self._model, self._max_running = model, max_running
        self._prefill_tokens = _PREFILL_ON_CPU if model.device.type == "cpu" else _PREFILL_ON_GPU
        self._prefilling: Group | None = None
        self._groups: list[Group] = []
        self._reports: list[Report] = []

    def _step(self) -> list[Report]:
        self._collect(is_idle=not (self._waiting or self._prefilling or self._groups))
        self._decode()
        self._prefill()
        reports, self._reports = self._reports, []
        return reports

    def _decode(self) -> None:
        self._preempt()
        for group in list(self._groups):
            try:
                if self._keep(group, [sequence for sequence in group.sequences if not sequence.done]):
                    logits = group.batch.forward([sequence.tokens[-1:] for sequence in group.sequences])
                    self._reports += advance(group.sequences, logits)
            except Exception as error:
                self._recover(group, error)
        # Sequences that have just finished running apart join a batch again.
        for group in list(self._groups):
            first = group.sequences[0]
            if len(group.sequences) == 1 and len(first.tokens) == first.apart_until and group in self._groups:
                self._groups.remove(group)
                self._join(group)

    def _keep(self, group: Group, kept: list[Sequence]) -> bool:
        """Shrink the group to `kept`, and return whether the group still exists."""
        if not kept:
            self._groups.remove(group)
        elif len(kept) < len(group.sequences):
            rows = [group.sequences.index(sequence) for sequence in kept]
            group.sequences = kept
            group.batch.keep(rows)
        return bool(kept)

    def _preempt(self) -> None:
        """Preempt the newest low-priority sequences until the caches fit. They will be prefilled again."""
        while sum(group.held for group in self._groups) > self._model.capacity and self._running > 1:
            running = [(sequence, group) for group in self._groups for sequence in group.sequences]
            last, group = max(reversed(running), key=lambda pair: (pair[0].done, pair[0].is_queued))
            self._waiting.insert(0, last)
            try:
                self._keep(group, [sequence for sequence in group.sequences if sequence is not last])
            except Exception as error:
                self._recover(group, error)

    def _prefill(self) -> None:
        budget = self._prefill_tokens
        while budget > 0 and (group := self._prefilling or self._admit()):
            self._prefilling = None
            (sequence,) = group.sequences
            if sequence.done:
                continue
            try:
                logits, tokens_read = self._read_chunk(sequence, group.batch)
                budget -= tokens_read
                if group.batch.length < len(sequence.tokens):
                    self._prefilling = group
                    continue
                self._reports += advance([sequence], logits)
            except Exception as error:
                self._recover(group, error)
                continue
            if not sequence.done:
                self._join(group)

    def _read_chunk(self, sequence: Sequence, batch: PaddedCaches) -> tuple[Any, int]:
        """Prefill the next chunk, and return the logits after it and its length."""
        start, prompt, alternatives = batch.length, sequence.generation.prompt, sequence.prompt_logprobs
        # Chunks have a fixed size, so that a prompt's arithmetic does not depend on what else is running.
        size = self._prefill_tokens if alternatives is None else _PREFILL_WITH_ALL_LOGITS
        images = {} if start else sequence.images
        # A model matches images against their tokens, so it must get all image tokens at once.
        chunk = sequence.tokens[start : start + (len(prompt) if images else size)]
        logits = batch.read([chunk], images, kept=1 if alternatives is None else len(chunk))
        if alternatives is not None:
            following = sequence.tokens[start + 1 : start + 1 + len(chunk)]
            sequence.prompt_rows[start:] = prompt_rows(logits[0], following, alternatives)
            if batch.length == len(prompt):
                self._reports.append(Report(sequence.generation, prompt_rows=sequence.prompt_rows))
                sequence.prompt_logprobs, sequence.prompt_rows = None, []
        return logits[:, -1], len(chunk)

    @property
    def _running(self) -> int:
        return sum(len(group.sequences) for group in self._groups)

    @property
    def _tokens_free(self) -> int:
        return self._model.capacity - sum(group.expected for group in self._groups)

    def _admit(self) -> Group | None:
        """Admit in order, so small sequences cannot starve a large one. An idle engine admits any size."""
        if not self._waiting:
            return None
        first = self._waiting[0]
        if self._groups and (
            self._running >= self._max_running
            or expected_length(first) > self._tokens_free
            or first.needs_all_memory
            or self._groups[0].sequences[0].needs_all_memory
        ):
            return None
        return Group(PaddedCaches(self._model, first.generation.adapter), [self._waiting.pop(0)])

    def _join(self, newcomer: Group) -> None:
        free_tokens = max(self._tokens_free - newcomer.expected, 0)
        for group in self._groups if self._model.can_batch else ():
            if (cost := group.cost_of_taking(newcomer)) is not None and cost <= free_tokens:
                group.sequences += newcomer.sequences
                try:
                    group.batch.extend(newcomer.batch)
                except Exception as error:
                    self._recover(group, error)
                return
        self._groups.append(newcomer)

    def _recover(self, group: Group, error: Exception) -> None:
        """Drop the corrupt cache, and restart its sequences apart, so that only the faulty one fails."""
        log.warning("The model failed on %d streams: %s.", len(group.sequences), first_line(error))
        if group in self._groups:
            self._groups.remove(group)
        group.batch.cache = None
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        # The traceback's frames hold the tensors of the failed step.
        error.__traceback__ = None
        self._model.check()  # If this fails too, the device is lost, and so is the engine.
        if len(group.sequences) > 1:
            for sequence in group.sequences:
                sequence.apart_until = len(sequence.tokens) + (_STEPS_APART << sequence.failures)
                sequence.failures += 1
            self._waiting[:0] = group.sequences
        elif is_memory and self._groups:
            group.sequences[0].needs_all_memory = True
            self._waiting[:0] = group.sequences
        else:
            failure = engine_failure(f"The model failed: {first_line(error)}.")
            self._reports.append(Report(group.sequences[0].generation, failure=failure))
