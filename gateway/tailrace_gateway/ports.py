"""What the APIs see of the gateway, and what it sees of them. No API touches Kafka or a socket."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web

from tailrace_gateway.prompting import Prompter
from tailrace_schemas.clean import Event
from tailrace_schemas.job import Constraint, Parsing, Sampling, TokenIds
from tailrace_schemas.model_card import ModelCard
from tailrace_schemas.results import Head, Start


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    hash: str
    card: ModelCard
    prompter: Prompter


@dataclass(slots=True)
class Order:
    """A checked request, in the terms of no API."""

    api: str
    id_prefix: str
    model: ServedModel
    prompts: list[TokenIds]
    sampling: Sampling
    parsing: Parsing
    stream: bool
    n: int = 1
    constraint: Constraint | None = None
    engine_options: dict[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    # Features that its engine must have. Name one for each field of the job that older engines would ignore.
    needs: list[str] = field(default_factory=list)
    user: str | None = None
    # The same for every turn of one conversation, so that they reach one engine and its prefix cache.
    # Without it, the start of the prompt serves.
    conversation: str | None = None
    # JSON that comes back to the renderer as `Head.view`, on whichever gateway renders the stream.
    view: dict[str, Any] = field(default_factory=dict)
    # Keep it, with the JSON in `context`, for `Core.stored`.
    store: bool = False
    context: dict[str, Any] = field(default_factory=dict)
    # Keep it, go on without the client, and answer as soon as the log holds it.
    background: bool = False


@dataclass(frozen=True, slots=True)
class Stored:
    start: Start
    # All its events, or None while it runs.
    events: list[Event] | None


class Renderer(ABC):
    """Turns one stream's clean events into an API's answer. A pure function of the head and the events."""

    def __init__(self, head: Head) -> None:
        self.head = head

    def opening(self) -> bytes:
        """SSE events that precede all others and need no clean event."""
        return b""

    @abstractmethod
    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        """Zero or more SSE events, each ending in a blank line. Unknown kinds give none."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What to send on a quiet stream. It changes no state."""

    @abstractmethod
    def whole(self, events: list[Event]) -> dict[str, Any]:
        """The body of a non-streaming answer. A background answer that still runs has no events."""


class Core(Protocol):
    """Every method raises `ApiError` for what the client should be told."""

    async def body(self, request: web.Request) -> dict[str, Any]:
        """The JSON object in the request, within the limits on size and depth."""

    def tenant(self, request: web.Request) -> str | None:
        """The name of the request's API key."""

    async def models(self) -> list[ServedModel]:
        """One per served name."""

    async def model(self, name: str) -> ServedModel: ...

    async def answer(self, request: web.Request, order: Order) -> web.StreamResponse:
        """Runs the order, and answers with SSE or JSON. Honours `Tailrace-Resumable`."""

    async def stored(self, request: web.Request, stream_id: str) -> Stored | None:
        """None if it is unknown, expired, deleted or another key's."""

    async def follow(self, request: web.Request, stored: Stored, skip: int) -> web.StreamResponse:
        """Streams it as SSE, live or finished, without its first `skip` SSE events."""

    async def cancel(self, stored: Stored) -> Stored:
        """Cancels it if it still runs, and returns it ended."""

    async def delete(self, stored: Stored) -> None:
        """Cancels it if it still runs, and hides it on every gateway."""


CORE: web.AppKey[Core] = web.AppKey("core")
