"""The model, and batches that sequences can join and leave between steps."""

import inspect
import logging
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tailrace_agents.backends.transformers.loading import cannot_run, free_memory, load_model
from tailrace_agents.model_files.adapters import Adapter, adapter_mismatch_error
from tailrace_agents.model_files.folders import first_line
from tailrace_runtime.service.settings import EngineSettings

log = logging.getLogger(__name__)

# The KV cache's share of free memory. The rest is for activations and a step's copies of the cache.
_CACHE_SHARE = 0.4


class CausalModel:
    def __init__(
        self, folder: Path, settings: EngineSettings, adapters: list[Adapter], takes_images: bool
    ) -> None:
        self.module = load_model(
            AutoModelForImageTextToText if takes_images else AutoModelForCausalLM, folder, settings
        )
        self.device = self.module.device
        self._parameters = inspect.signature(self.module.forward).parameters
        self._takes_positions = "position_ids" in self._parameters
        # The name that PEFT knows each adapter by. An adapter's own name may have a dot, which PEFT forbids.
        self._peft_names: dict[str | None, str] = {}
        self.can_batch = False
        try:
            self.can_batch = self._takes_positions and _is_plain(self.check().cache)
        except Exception as error:
            raise cannot_run(settings, error) from error
        for adapter in adapters:
            try:
                self._load_adapter(adapter)
            except Exception as error:
                raise adapter_mismatch_error(adapter, settings, first_line(error)) from error
        self.capacity = settings.max_held_tokens or self._tokens_that_fit()
        how = "" if self.can_batch else " Its cache cannot be batched, so streams take turns."
        log.info(
            "Loaded %s on %s as %s, with room for %d tokens.%s",
            *(settings.model, self.device, self.module.dtype, self.capacity, how),
        )

    def _tokens_that_fit(self) -> int:
        if self.device.type in ("cpu", "mps"):
            free = free_memory()
        else:
            free, _ = torch.accelerator.get_memory_info()
        layers = getattr(self.check().cache, "layers", ())
        tensors = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
        token_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return int(free * _CACHE_SHARE / max(token_bytes, 1))

    def _load_adapter(self, adapter: Adapter) -> None:
        from peft import PeftConfig, get_peft_model

        name = f"adapter{len(self._peft_names)}"
        if not self._peft_names:
            self.module = get_peft_model(self.module, PeftConfig.from_pretrained(adapter.folder), name)
        keys = self.module.load_adapter(adapter.folder, name, torch_device=str(self.device))
        if unmatched := [*keys.unexpected_keys, *keys.missing_keys]:
            raise ValueError(f"only one of the two has {unmatched[0]}")
        self.module.eval()
        self._peft_names |= {None: "__base__", adapter.name: name}
        self.check(adapter.name)

    def check(self, adapter: str | None = None) -> "PaddedCaches":
        """Run one token through the model, and raise if that fails."""
        batch = PaddedCaches(self, adapter)
        batch.forward([[0]])
        return batch

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(
        self,
        tokens: Any,
        mask: Any,
        cache: Any,
        adapters: list[str | None],
        images: dict[str, Any],
        kept: int,
    ) -> tuple[Any, Any]:
        """Return the logits at each row's last `kept` tokens, and the cache."""
        options: dict[str, Any] = {
            name: value.to(self.device, self.module.dtype if value.is_floating_point() else None)
            for name, value in images.items()
            if name in self._parameters
        }
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = kept
        if self._peft_names:
            options["adapter_names"] = [self._peft_names[adapter] for adapter in adapters]
        if self._takes_positions:
            options["position_ids"] = (mask.cumsum(-1) - 1)[:, -tokens.shape[1] :]
        if cache is None and self.can_batch:
            # A cache made without the config keeps tokens beyond a sliding window. The mask hides them.
            cache = DynamicCache()
        output = self.module(
            input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True, **options
        )
        return output.logits[:, -kept:].float(), output.past_key_values


def _is_plain(cache: Any) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


class PaddedCaches:
    """The attention caches of some sequences, padded on the left to one length."""

    def __init__(self, model: CausalModel, adapter: str | None) -> None:
        self._model = model
        self._adapters = [adapter]
        self.cache: Any = None
        self._mask = torch.ones((1, 0), dtype=torch.long, device=model.device)

    @property
    def length(self) -> int:
        return int(self._mask.shape[1])

    def forward(self, tokens: list[list[int]]) -> Any:
        """Append the same number of tokens to each row, and return each row's next logits."""
        return self.read(tokens, {}, kept=1)[:, -1]

    def read(self, tokens: list[list[int]], images: dict[str, Any], kept: int) -> Any:
        """Like `forward`, but also pass image inputs, and return the logits of the last `kept` tokens."""
        ids = torch.tensor(tokens, device=self._model.device)
        self._mask = pad(self._mask, (0, ids.shape[1]), value=1)
        logits, self.cache = self._model.run(ids, self._mask, self.cache, self._adapters, images, kept)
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
        self._adapters += other._adapters

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows, and the padding that only they needed."""
        mask, self._adapters = self._mask[rows], [self._adapters[row] for row in rows]
        start = self.length - int(mask.sum(-1).max())
        self._mask = mask[:, start:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, start:], layer.values[rows, :, start:]
