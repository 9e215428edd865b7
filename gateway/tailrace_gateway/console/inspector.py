"""The routes under `/console/streams/{id}`. Each first finds the stream and checks that the key owns it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from functools import partial

from aiohttp import web

from tailrace_gateway.console.report import Report
from tailrace_gateway.console.scan import Scan, TooFar
from tailrace_gateway.errors import ApiError
from tailrace_gateway.http.answers import uncached_json
from tailrace_gateway.http.middleware import CALLER
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.teams.audit import log_action
from tailrace_gateway.types import Caller
from tailrace_runtime.database.database import Database
from tailrace_runtime.encoding.records import BadRecord, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.clean import BY_CLIENT, BY_OPERATOR
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.tokens import Opened

MAX_INSPECTIONS = 8
MAX_INSPECTIONS_PER_KEY = 4
FIND_TIMEOUT_S = 30


class Inspector:
    def __init__(
        self,
        cluster: Cluster,
        presence: Presence,
        catalog: ModelCatalog,
        stored_streams: StoredStreams,
        database: Database,
    ) -> None:
        self._cluster, self._presence, self._catalog = cluster, presence, catalog
        self._stored_streams, self._database = stored_streams, database
        self._running: Counter[str | None] = Counter()

    async def inspect(self, request: web.Request) -> web.StreamResponse:
        stream_id, caller = request.match_info["id"], request[CALLER]
        tokens, clean = self._scan(Topic.TOKENS, stream_id), self._scan(Topic.CLEAN, stream_id)
        with self._inspection_slot(caller.key_name):
            async with self._search_timeout():
                opened, stored = await self._find(caller, tokens)
                has_events = opened and await clean.rewind(lambda event: event[1] == 0)
            roster, is_deleted = self._presence.roster, partial(self._is_deleted, stream_id, opened)
            if stored and stored.last and not has_events:
                caller.hold_memory(stored.footprint)
                return await Report(None, roster, is_deleted).send_answer(request, stored, tokens.address)
            assert opened is not None
            models = [model for model in self._catalog.models() if model.hash == opened.model_hash]
            report = Report(models[0].prompter if models else None, roster, is_deleted)
            await report.begin(request, opened, tokens.address)
            await report.follow(tokens, clean)
            return report.response

    async def cancel(self, request: web.Request) -> web.Response:
        """Cancel the stream, unless it has already ended."""
        stream_id, caller = request.match_info["id"], request[CALLER]
        tokens = self._scan(Topic.TOKENS, stream_id)
        with self._inspection_slot(caller.key_name):
            async with self._search_timeout():
                await self._find(caller, tokens)
        if caller.is_operator:
            await self._database.write(log_action, f"POST {request.path}", {})
        self._stored_streams.cancel_by_id(stream_id, BY_OPERATOR if caller.is_operator else BY_CLIENT)
        return web.Response(status=202)

    async def was_deleted(self, request: web.Request) -> web.Response:
        """Report whether a stream was deleted. The page polls this, so a "no" reads nothing from Kafka."""
        stream_id, caller = request.match_info["id"], request[CALLER]
        if not await self._stored_streams.is_deleted(stream_id):
            return uncached_json({"deleted": False})
        if caller.is_operator or await self._stored_streams.was_deleted_for(stream_id, caller):
            return uncached_json({"deleted": True})
        tokens = self._scan(Topic.TOKENS, stream_id)
        with self._inspection_slot(caller.key_name):
            async with self._search_timeout():
                return uncached_json({"deleted": await _own_opened(caller, tokens) is not None})

    async def _find(self, caller: Caller, tokens: Scan) -> tuple[Opened | None, StoredStream | None]:
        """Return what the log and the database have of the stream. If the log lacks it, it has ended."""
        opened = await _own_opened(caller, tokens)
        if await self._is_deleted(tokens.stream_id, opened):
            raise _not_found()
        if opened and (opened.response_id or not opened.keep):
            return opened, None
        find = (
            self._stored_streams.find_any
            if caller.is_operator
            else partial(self._stored_streams.find, caller=caller)
        )
        stored = await find(tokens.stream_id)
        if stored and (opened or stored.last):
            return opened, stored
        if stored and stored.is_waiting:
            message = "This response is waiting in the queue. Inspect it again when it has begun."
            raise ApiError(409, message, code="stream_queued")
        raise _not_found()

    async def _is_deleted(self, stream_id: str, opened: Opened | None) -> bool:
        """A turn of a tool loop is deleted with its response."""
        ids = filter(None, (stream_id, opened.response_id if opened else None))
        return any([await self._stored_streams.is_deleted(one) for one in ids])

    def _scan(self, topic: Topic, stream_id: str) -> Scan:
        address = stream_address(stream_id)
        if not address:
            message = (
                "No such stream: that is not a stream's id. An answer has it as `id`, "
                "and an error as `stream_id`, whatever `X-Request-Id` was sent."
            )
            raise ApiError(404, message, code="stream_not_found")
        if max(address.tokens_lane, address.clean_lane) >= self._cluster.lanes:
            raise _not_found()
        return Scan(self._cluster, topic, stream_id, address)

    @contextlib.asynccontextmanager
    async def _search_timeout(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(FIND_TIMEOUT_S):
                yield
        except (TimeoutError, TooFar):
            message = "The stream could not be found in time. `tailrace record` has no such limit."
            if reason := self._presence.heartbeat_problem():
                message = f"The stream cannot be read: {reason}."
            raise ApiError(503, message, code="unavailable") from None

    @contextlib.contextmanager
    def _inspection_slot(self, tenant: str | None) -> Iterator[None]:
        if self._running.total() >= MAX_INSPECTIONS or self._running[tenant] >= MAX_INSPECTIONS_PER_KEY:
            message = "Too many streams are being inspected; try again shortly."
            raise ApiError(429, message, code="overloaded")
        self._running[tenant] += 1
        try:
            yield
        finally:
            self._running[tenant] -= 1


async def _own_opened(caller: Caller, tokens: Scan) -> Opened | None:
    entry = await tokens.rewind(lambda entry: entry.get("type") == "opened")
    try:
        opened = validate(Opened, entry)
    except BadRecord:
        return None
    return opened if caller.is_operator or opened.key_name == caller.key_name else None


def _not_found() -> ApiError:
    message = (
        "No such stream: the id is wrong, or it never reached Kafka, has expired, was deleted "
        "or is another API key's."
    )
    return ApiError(404, message, code="stream_not_found")
