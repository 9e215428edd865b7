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
    # Its template has a place for them, and some engine takes them.
    sees_images: bool = False
    # Of an adapter: the model that it is for.
    parent: str | None = None
    # The version of the weights that was chosen for this request.
    version: str | None = None
