"""A model under one of its names."""

from dataclasses import dataclass

from tailrace_gateway.prompting import Prompter
from tailrace_schemas.model_card import ModelCard


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    hash: str
    card: ModelCard
    prompter: Prompter
