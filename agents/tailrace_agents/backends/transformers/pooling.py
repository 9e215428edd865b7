"""Runs embedding models, cross-encoders and classifiers on a thread, one batch of texts at a time."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification

from tailrace_agents.backends.base import RunningChoice
from tailrace_agents.backends.common import class_probabilities, engine_failure
from tailrace_agents.backends.transformers.loading import cannot_run, load_model
from tailrace_agents.backends.transformers.model_thread import ModelThread
from tailrace_agents.backends.transformers.sequence import Work
from tailrace_agents.backends.transformers.step import Report
from tailrace_agents.model_files.folders import first_line, read_json
from tailrace_agents.model_files.pooling import read_modules
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Pooling
from tailrace_schemas.records.model_card import Pooler

log = logging.getLogger(__name__)

# The most tokens in one batch, including padding.
_MOST_TOKENS = 16_384
# Each method takes the hidden states of all tokens, and a mask that is false for padding.
_METHODS: dict[str | None, Callable[[Any, Any], Any]] = {
    "cls": lambda states, mask: states[:, 0],
    "last": lambda states, mask: states[torch.arange(len(states)), mask.sum(1) - 1],
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1),
}


class PoolingModel:
    def __init__(self, folder: Path, settings: EngineSettings, pooler: Pooler) -> None:
        self._pooler, has_head = pooler, pooler.task != "embed"
        modules = [] if has_head else read_modules(folder)
        lacking = {kind for kind, _ in modules} - {"Transformer", "Pooling", "Dense", "Normalize"}
        if not has_head and pooler.method not in _METHODS:
            lacking.add(f"pooling by {pooler.method}")
        if lacking:
            raise UserError(f"{settings.model} needs {min(lacking)}, which the transformers engine lacks.")
        model = load_model(AutoModelForSequenceClassification if has_head else AutoModel, folder, settings)
        self.module = model.get_encoder() if model.config.is_encoder_decoder and not has_head else model
        self._padding = getattr(model.config, "pad_token_id", None) or 0
        takes_types = "token_type_ids" in inspect.signature(self.module.forward).parameters
        has_types = takes_types and getattr(model.config, "type_vocab_size", 0) > 1
        self._has_types = has_types and pooler.task == "score"
        self._dense = torch.nn.Sequential(*(_dense(path) for kind, path in modules if kind == "Dense"))
        self._dense.to(model.device)
        try:
            self.check()
        except Exception as error:
            raise cannot_run(settings, error) from error
        log.info("Loaded %s on %s as %s, to %s.", settings.model, model.device, model.dtype, pooler.task)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def check(self) -> None:
        """Run one token through the model, and raise if that fails."""
        self.module(input_ids=torch.ones((1, 1), dtype=torch.long, device=self.module.device))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(self, generations: list[RunningChoice]) -> list[list[float]]:
        device = self.module.device
        rows = [torch.tensor(generation.prompt.tolist()) for generation in generations]
        ids = pad_sequence(rows, batch_first=True, padding_value=self._padding).to(device)
        positions = torch.arange(ids.shape[1], device=device)
        mask = positions < torch.tensor([[len(row)] for row in rows], device=device)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if self._has_types:
            starts = [[_options(one).document_starts[one.choice]] for one in generations]
            inputs["token_type_ids"] = ((positions >= torch.tensor(starts, device=device)) & mask).long()
        output = self.module(**inputs)
        if self._pooler.task != "embed":
            results = output.logits.float()
        else:
            results = self._dense(_METHODS[self._pooler.method](output.last_hidden_state.float(), mask))
        return [self._finished(*pair) for pair in zip(results.cpu(), generations, strict=True)]

    def _finished(self, result: Any, generation: RunningChoice) -> list[float]:
        options, by_default = _options(generation), self._pooler.activates
        if self._pooler.task == "classify":
            return class_probabilities(result.tolist(), self._pooler, options)
        result = result[: options.dimensions]
        if self._pooler.task == "score":
            result = result.sigmoid() if by_default and options.use_activation is not False else result
        elif by_default if options.use_activation is None else options.use_activation:
            result = normalize(result, dim=0)
        return list(result.tolist())


def _options(generation: RunningChoice) -> Pooling:
    assert generation.job.pooling
    return generation.job.pooling


def _dense(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    if not (folder / "model.safetensors").exists():
        raise UserError(f"{folder} has no model.safetensors.")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = load_file(folder / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])())


class PoolingScheduler(ModelThread[Work]):
    def __init__(self, model: PoolingModel, batch_size: int) -> None:
        super().__init__()
        self._model, self._batch_size = model, batch_size

    def _step(self) -> list[Report]:
        return self._pool(batch) if (batch := self._next_batch()) else []

    def _next_batch(self) -> list[RunningChoice]:
        self._collect(is_idle=not self._waiting)
        batch: list[RunningChoice] = []
        longest = 0
        for text in self._waiting[: self._batch_size]:
            longest = max(longest, len(text.generation.prompt))
            if batch and longest * (len(batch) + 1) > _MOST_TOKENS:
                break
            batch.append(text.generation)
        del self._waiting[: len(batch)]
        return batch

    def _pool(self, batch: list[RunningChoice]) -> list[Report]:
        """Run a batch. If it fails, run each text alone, so that only the faulty text gets an error."""
        try:
            results = self._model.run(batch)
            return [Report(one, pooled=result) for one, result in zip(batch, results, strict=True)]
        except Exception as error:
            reason = first_line(error)
        log.warning("The model failed on %d texts: %s.", len(batch), reason)
        self._model.check()  # If this fails too, the device is lost, and so is the engine.
        if len(batch) == 1:
            return [Report(batch[0], failure=engine_failure(f"The model failed: {reason}."))]
        return [report for generation in batch for report in self._pool([generation])]
