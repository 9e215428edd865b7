"""A model under one of its names."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from tailrace_gateway.prompting import Prompter
from tailrace_schemas.records.model_card import ModelCard


class Target(NamedTuple):
    """A served name, and one of its versions or all."""

    name: str
    version: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read NAME or NAME@VERSION, or raise `ValueError`. A version may have an @ of its own."""
        name, at, version = text.partition("@")
        if not name or (at and not version) or (name, version) != (name.strip(), version.strip()):
            raise ValueError(f"{text!r} is not NAME or NAME@VERSION")
        return cls(name, version or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    def includes(self, name: str, version: str | None) -> bool:
        return name == self.name and self.version in (None, version)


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
    # This is that version too if a route has named it. No other may then run the request.
    pinned_version: str | None = None
    # The route through which it was asked for, and where this request is to be mirrored.
    route: str | None = None
    mirror: Target | None = None

    @property
    def asked_name(self) -> str:
        return self.route or self.name
