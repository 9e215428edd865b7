"""One description of each route serves both the router and the OpenAPI document."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pydantic import BaseModel

from tailrace_gateway.streams.results.stored import StoredStream
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head


class JsonBody(NamedTuple):
    fields: dict[str, Any]
    # For `offload`: about the bytes that each step on it works through.
    weight: int = 0


class FormField(NamedTuple):
    name: str
    filename: str | None
    chunks: AsyncIterator[bytes]


class Upload(Protocol):
    """A body that is too large for memory. Both raise `ApiError` beyond `max_bytes`."""

    def chunks(self, max_bytes: int) -> AsyncIterator[bytes]: ...

    def fields(self, max_bytes: int) -> AsyncIterator[FormField]: ...


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """One request, as its operation sees it."""

    caller: Caller
    # Empty for an operation that takes none.
    body: JsonBody
    path: Mapping[str, str]
    query: Mapping[str, str]
    headers: Mapping[str, str]
    # Only for an operation that reads its body by itself.
    upload: Upload | None = None


class Replay(NamedTuple):
    """A kept stream to send as SSE, live or finished, without its first `skip` SSE events."""

    stored: StoredStream
    skip: int


class WholeAnswer(NamedTuple):
    """A stream's events to send as one JSON answer."""

    head: Head
    # Each choice's events.
    choices: Sequence[Iterable[Event]]
    # Of all those, in bytes.
    size: int = 0


class Download(NamedTuple):
    """JSON Lines from the file store."""

    size: int
    chunks: AsyncIterator[bytes]


# A JSON answer, an order to start, or a stream or a file to send.
Outcome: TypeAlias = dict[str, Any] | GenerationRequest | Replay | WholeAnswer | Download


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    # Its name is the operation's id, and its docstring the summary.
    handler: Callable[[ApiRequest], Awaitable[Outcome]]
    # The JSON of a success, if it can answer with JSON.
    result: type[BaseModel] | None
    # The shapes that the body may have.
    bodies: tuple[type[BaseModel], ...] = ()
    query: type[BaseModel] | None = None
    # The shapes that its server-sent events may have, if it streams.
    events: tuple[type[BaseModel], ...] = ()
    headers: tuple[str, ...] = ()
    # The type of a body that the handler reads by itself, as it comes.
    uploads: Literal["application/json", "multipart/form-data"] | None = None
    downloads: bool = False
    # Other paths at which it answers.
    aliases: tuple[str, ...] = ()
    # A route that can be queued has this function, which turns a body into a generation request.
    prepare: Callable[[JsonBody, Caller], Awaitable[GenerationRequest]] | None = None
