"""Starts the streams of queued requests, each under a claim in the database."""

import asyncio

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.dispatch.lease import Lease
from tailrace_gateway.dispatch.limiter import per_key
from tailrace_gateway.dispatch.names import ModelNames
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.offload import LARGE_BYTES
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.streams.owned import OwnedStream
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.queue import QueueEntry
from tailrace_schemas.records.tokens import Failure

# Each key may have this many bodies in memory. A body is dropped once its stream has started.
SMALL_BODIES, LARGE_BODIES = 64, 1
DISPATCHER_FAILED = Failure(code="server_error", message="The dispatcher failed; its log has the cause.")


class Launcher:
    def __init__(
        self,
        keyring: Keyring,
        directory: Directory,
        catalog: ModelCatalog,
        names: ModelNames,
        starter: StreamStarter,
        start_wait_s: float,
    ) -> None:
        self._keyring, self._directory, self._catalog, self._names = keyring, directory, catalog, names
        self._starter, self._start_wait_s = starter, start_wait_s
        self._small, self._large = per_key(SMALL_BODIES), per_key(LARGE_BODIES)

    def body_slot(self, key_name: str | None, size: int) -> asyncio.Semaphore:
        """Return the semaphore to hold while a request's body is in memory."""
        return (self._large if size > LARGE_BYTES else self._small)[key_name]

    def hold_memory(self, key_name: str | None, size: int = 0) -> Hold:
        return Hold(self._keyring.allowance(key_name).memory, size)

    def authorize(self, caller: Caller) -> Caller:
        return self._directory.authorize(caller)

    def check_model(self, model: str | None, caller: Caller) -> None:
        """Check the known names first, since the catalog forgets a model whose engines are long gone."""
        if model is None:
            return
        if not self._names.knows(model, caller.allowed_models):
            message = (
                f"The model {quoted(model)} does not exist: no engine has served it to this API key, "
                "and --queued-models does not name it."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        self.check_served(model)

    def check_served(self, model: str) -> None:
        if not self._catalog.is_served(model):
            raise ApiError(503, "No engine serves the model just now.", code="no_engine")

    async def start(
        self, generation: GenerationRequest, caller: Caller, lease: Lease, name: str
    ) -> OwnedStream:
        """Start a stream for the request of this name. Afterwards, call `leave`."""

        async def claim(stream_id: str) -> None:
            await lease.claim(name, stream_id, now_ms() + self._start_wait_s * 1000)

        return await self._starter.start(generation, caller, claim)

    def leave(self, stream: OwnedStream) -> None:
        self._starter.leave(stream)


def caller_of(entry: QueueEntry) -> Caller:
    return Caller(
        key_name=entry.key_name,
        key_id=entry.key_id,
        user=entry.user,
        request_id=entry.x_request_id,
        traceparent=entry.traceparent,
        allowed_models=entry.allowed_models,
    )
