"""A model under one of its names."""

from dataclasses import dataclass

from tailrace_gateway.prompting import Prompter
from tailrace_schemas.records.model_card import ModelCard


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    hash: str
    card: ModelCard
    prompter: Prompter
    # Whether the chat template can show images and some engine accepts them.
    sees_images: bool = False
    # The base model's name, if this is an adapter.
    parent: str | None = None
    # The version of the weights that was chosen for this request.
    version: str | None = None
