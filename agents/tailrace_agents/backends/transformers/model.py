"""The model, and batches that sequences can join and leave between steps."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import logging as transformers_logging

from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import EngineSettings

log = logging.getLogger(__name__)

_MAX_FLOAT32_PARAMETERS = 2_000_000_000
# Of the free memory. The rest is for the copies that a step makes of the cache, and for activations.
_CACHE_SHARE = 0.4
# vLLM's names beside torch's.
_DTYPES = {"half": "float16", "float": "float32"} | {n: n for n in ("auto", "float16", "bfloat16", "float32")}


class CausalModel:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        if settings.dtype not in _DTYPES:
            raise UserError(f"Unknown --dtype {settings.dtype}: use one of {', '.join(sorted(_DTYPES))}.")
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        transformers_logging.disable_progress_bar()
        try:
            self._model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=_DTYPES[settings.dtype], trust_remote_code=settings.trust_remote_code
            ).to(self.device)
            if settings.dtype == "auto" and self._wants_float32():
                self._model.float()
            takes = inspect.signature(self._model.forward).parameters
            self._takes_positions = "position_ids" in takes
            self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
            self.can_batch = False
            self.can_batch = self._takes_positions and _is_plain(self.check().cache)
        except Exception as error:
            raise UserError(f"transformers cannot run {settings.model}: {first_line(error)}.") from error
        self.capacity = settings.max_held_tokens or self._tokens_that_fit()
        how = "" if self.can_batch else " Its cache cannot be batched, so streams take turns."
        log.info(
            "Loaded %s on %s as %s, with room for %d tokens.%s",
            *(settings.model, self.device, self._model.dtype, self.capacity, how),
        )

    def _tokens_that_fit(self) -> int:
        if self.device.type in ("cpu", "mps"):
            free = psutil.virtual_memory().available
        else:
            free, _ = torch.accelerator.get_memory_info()
        layers = getattr(self.check().cache, "layers", ())
        tensors = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
        token_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return int(free * _CACHE_SHARE / max(token_bytes, 1))

    def _wants_float32(self) -> bool:
        """A CPU with no instructions for bfloat16 reads a prompt several times faster in float32."""
        if self.device.type != "cpu" or self._model.num_parameters() > _MAX_FLOAT32_PARAMETERS:
            return False
        native = any(has for feature, has in torch.cpu.get_capabilities().items() if "bf16" in feature)
        return not (native and self._model.dtype == torch.bfloat16)

    def use_this_thread(self) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            # Threads that wait for each other lose badly when the broker or the gateway takes a core.
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // 2)))

    def check(self) -> "PaddedCaches":
        """Runs one token, and raises if the model cannot."""
        batch = PaddedCaches(self)
        batch.forward([[0]])
        return batch

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(self, tokens: Any, mask: Any, cache: Any) -> tuple[Any, Any]:
        options: dict[str, Any] = dict(self._options)
        if self._takes_positions:
            options["position_ids"] = (mask.cumsum(-1) - 1)[:, -tokens.shape[1] :]
        if cache is None and self.can_batch:
            # Made without the config, it keeps whole sliding windows too; the mask still applies them.
            cache = DynamicCache()
        output = self._model(
            input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True, **options
        )
        return output.logits[:, -1].float(), output.past_key_values


def _is_plain(cache: Any) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


class PaddedCaches:
    """The attention caches of some sequences, padded on the left to one length."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self.cache: Any = None
        self._mask = torch.ones((1, 0), dtype=torch.long, device=model.device)

    @property
    def length(self) -> int:
        return int(self._mask.shape[1])

    def forward(self, tokens: list[list[int]]) -> Any:
        """Appends as many tokens to each row, and returns each row's next logits."""
        ids = torch.tensor(tokens, device=self._model.device)
        self._mask = pad(self._mask, (0, ids.shape[1]), value=1)
        logits, self.cache = self._model.run(ids, self._mask, self.cache)
        return logits

    def extend(self, other: "PaddedCaches") -> None:
        length = max(self.length, other.length)
        mine, theirs = length - self.length, length - other.length
        for layer, added in zip(self.cache.layers, other.cache.layers, strict=True):
            layer.keys = torch.cat([pad(layer.keys, (0, 0, mine, 0)), pad(added.keys, (0, 0, theirs, 0))])
            layer.values = torch.cat(
                [pad(layer.values, (0, 0, mine, 0)), pad(added.values, (0, 0, theirs, 0))]
            )
        self._mask = torch.cat([pad(self._mask, (mine, 0)), pad(other._mask, (theirs, 0))])

    def keep(self, rows: list[int]) -> None:
        """Drops the other rows, and the padding that only they needed."""
        mask = self._mask[rows]
        start = self.length - int(mask.sum(-1).max())
        self._mask = mask[:, start:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, start:], layer.values[rows, :, start:]
