"""Route descriptions, which both the HTTP router and the OpenAPI document are built from."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pydantic import BaseModel

from tailrace_gateway.api.common.mirroring import allow_mirror
from tailrace_gateway.api.common.validation import M, parse
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.feed import Subscription
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.results import Head
from tailrace_schemas.records.tokens import Failure


class JsonBody(NamedTuple):
    fields: dict[str, Any]
    # `offload` takes this estimate of the bytes that each step must process.
    weight: int = 0

    async def parse(self, model: type[M]) -> M:
        return await offload(self.weight, parse, model, self.fields)


class FormField(NamedTuple):
    name: str
    filename: str | None
    chunks: AsyncIterator[bytes]


class Upload(Protocol):
    """A request body too large for memory. Both methods raise `ApiError` beyond `max_bytes`."""

    # This is the hash of the bytes that have been read so far.
    hash: "hashlib._Hash"

    def chunks(self, max_bytes: int) -> AsyncIterator[bytes]: ...

    def fields(self, max_bytes: int) -> AsyncIterator[FormField]: ...


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A request as an operation's handler receives it."""

    caller: Caller
    # The body is empty for an operation that takes none.
    body: JsonBody
    path: Mapping[str, str]
    query: Mapping[str, str]
    headers: Mapping[str, str]
    # This is set only for an operation that reads its own body.
    upload: Upload | None = None
    # The method and the path, for the log of what operators do.
    action: str = ""


class Replay(NamedTuple):
    """A stored stream to send as SSE, live or finished, without its first `skip` SSE events."""

    stored: StoredStream
    skip: int


class WholeAnswer(NamedTuple):
    """A stream's events to send as one JSON answer."""

    head: Head
    choices: Sequence[Iterable[Event]]
    # This is the total size of the events in bytes.
    size: int = 0


def answer_so_far(stored: StoredStream) -> WholeAnswer:
    """Return a stored response with its status. It has its output once it has ended."""
    so_far: list[Event] = [] if stored.is_waiting else [(0, "start", None)]
    return WholeAnswer(stored.start.head, [stored.events or so_far], stored.size)


class Running(Protocol):
    """A stream or a run, at the gateway that has started it."""

    head: Head
    head_bytes: int
    subscription: Subscription

    def model_version(self) -> str | None: ...

    def give_up(self, failure: Failure) -> None: ...


class Started(NamedTuple):
    """An answer that is being written. Call `leave` once the client has it, or has gone."""

    stream: Running
    leave: Callable[[], None]
    is_streamed: bool
    background: bool
    resumable: bool


class Download(NamedTuple):
    """JSON Lines from the file store."""

    size: int
    chunks: AsyncIterator[bytes]


# A handler returns something to send, or a generation request to start first.
Sendable: TypeAlias = dict[str, Any] | Started | Replay | WholeAnswer | Download
Outcome: TypeAlias = Sendable | GenerationRequest


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    # The handler's name is the OpenAPI operation id, and its docstring is the summary.
    handler: Callable[[ApiRequest], Awaitable[Outcome]]
    # This models a successful response, if the operation can answer with JSON.
    result: type[BaseModel] | None
    # The body may match any of these models.
    bodies: tuple[type[BaseModel], ...] = ()
    query: type[BaseModel] | None = None
    # If the operation streams, each server-sent event matches one of these models.
    events: tuple[type[BaseModel], ...] = ()
    headers: tuple[str, ...] = ()
    # If set, the handler reads a body of this content type itself, as it arrives.
    uploads: Literal["application/json", "multipart/form-data"] | None = None
    downloads: bool = False
    # The operation is also served at these paths.
    aliases: tuple[str, ...] = ()
    # A route that can be queued has this function, which turns a body into a generation request.
    prepare: Callable[[JsonBody, Caller], Awaitable[GenerationRequest]] | None = None
    # The input rules apply to this route too, since an engine may do the counting.
    counts_tokens: bool = False
    # The route cannot be queued, but a model reads its body, now or later.
    has_input: bool = False
    # A route that creates a batch has the handler that retrieves it, for a repeated `Idempotency-Key`.
    retrieve: Callable[[ApiRequest], Awaitable[Sendable]] | None = None

    @property
    def starts_work(self) -> bool:
        return bool(
            self.prepare or self.retrieve or (self.has_input and "model" in self.bodies[0].model_fields)
        )


def queueable(
    path: str,
    prepare: Callable[[JsonBody, Caller], Awaitable[GenerationRequest]],
    result: type[BaseModel],
    body: type[BaseModel],
    events: tuple[type[BaseModel], ...] = (),
    aliases: tuple[str, ...] = (),
) -> Operation:
    """Describe a route that only starts what `prepare` returns. Its name and docstring are the handler's."""

    async def prepare_with_mirror(body: JsonBody, caller: Caller) -> GenerationRequest:
        return allow_mirror(await prepare(body, caller), body.fields, partial(prepare, body))

    @wraps(prepare)
    async def handler(request: ApiRequest) -> Outcome:
        return await prepare_with_mirror(request.body, request.caller)

    headers = ("Tailrace-Resumable",) if events else ()
    return Operation(
        "POST",
        path,
        handler,
        result,
        (body,),
        events=events,
        headers=headers,
        aliases=aliases,
        prepare=prepare_with_mirror,
    )
