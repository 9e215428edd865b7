"""A model's image processor. It never gets user text, in which it would parse special tokens."""

import logging
import threading
from array import array
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor

from tailrace_agents.backends.base import Refusal
from tailrace_agents.backends.common import check_length
from tailrace_agents.backends.images import decode_image
from tailrace_agents.model_files.card import language_config
from tailrace_agents.model_files.folders import first_line, read_json
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Image, Job, TokenIds, unpack_tokens
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger(__name__)


def load_vision(folder: Path, settings: EngineSettings, card: ModelCard) -> "Vision | None":
    """Load the image processor. If there is none or it fails, return None, and the model serves only text."""
    config = language_config(read_json(folder / "config.json"))
    if "vision_config" not in config:
        return None
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    try:
        if "mrope_section" in rope or config.get("cross_attention_layers"):
            raise ValueError(
                "its images do not take plain positions in the prompt, so it needs --engine vllm"
            )
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        return Vision(processor, settings.mm_processor_kwargs, card)
    except Exception as error:
        log.warning("%s will take no images: %s.", settings.model, first_line(error))
        return None


class Vision:
    """Turns images into tokens and model inputs. Its methods block."""

    def __init__(self, processor: Any, options: dict[str, Any], card: ModelCard) -> None:
        self._processor, self._options, self._card = processor, options, card
        self._placeholder = str(processor.image_token)
        self._placeholder_id = processor.tokenizer.convert_tokens_to_ids(self._placeholder)
        # The processor's tokenizer is not thread-safe.
        self._lock = threading.Lock()

    def expanded(self, job: Job) -> TokenIds:
        """Insert image tokens one image at a time, so a long prompt is refused before it takes the memory."""
        bare, prompt = unpack_tokens(job.prompts[0]), array("I")
        if bare.count(self._placeholder_id) != len(job.images):
            raise Refusal(f"The chat template does not write one {self._placeholder} for each image.")
        start = 0
        for image in job.images:
            position = bare.index(self._placeholder_id, start)
            prompt += bare[start:position]
            prompt.extend(self._process([image])["input_ids"][0].tolist())
            start = position + 1
            if not job.stops_after:
                check_length(len(prompt), self._card)
        return prompt + bare[start:]

    def inputs(self, job: Job, prompt: TokenIds) -> dict[str, Any]:
        """Return the tensors that the model takes beside the expanded prompt."""
        processed = self._process(job.images)
        ids = processed.pop("input_ids")
        processed.pop("attention_mask", None)
        for name in [name for name in processed if name.endswith("token_type_ids")]:
            processed[name] = torch.isin(torch.tensor([prompt.tolist()]), ids[processed[name] == 1]).long()
        return {name: value for name, value in processed.items() if torch.is_tensor(value)}

    def _process(self, images: list[Image]) -> dict[str, Any]:
        text = self._placeholder * len(images)
        with self._lock:
            pictures = [decode_image(image) for image in images]
            try:
                processed = self._processor(
                    text=[text],
                    images=[pictures],
                    add_special_tokens=False,
                    return_tensors="pt",
                    **self._options,
                )
            except ValueError as error:
                message = f"The model cannot take the image at `{images[0].param}`: {first_line(error)}."
                raise Refusal(message, images[0].param, code="invalid_image") from None
        return dict(processed)
