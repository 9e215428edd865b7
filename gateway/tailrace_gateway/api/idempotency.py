"""`Idempotency-Key`: a repeated request joins the first, on any gateway."""

import hashlib
import re
from dataclasses import dataclass, replace

import orjson

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import (
    ApiRequest,
    Operation,
    Replay,
    Sendable,
    WholeAnswer,
    answer_so_far,
)
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.storage.idempotency import read_key
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_gateway.streams.feed import DISCONNECTED
from tailrace_gateway.streams.stored_streams import StoredStreams
from tailrace_gateway.types import IdempotencyKey
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import digest, owner_digest
from tailrace_runtime.encoding.json_values import dumps
from tailrace_schemas.api.batches import MAX_MESSAGE_BATCH_BYTES

IDEMPOTENCY_KEY = "Idempotency-Key"
_KEY = re.compile(r"[ -~]{1,255}")
# An answer with only these events has not begun: no token was written, and no tool was called.
_BEFORE_OUTPUT = ("start", "item", "listed", "turn", "error")


@dataclass(frozen=True)
class Idempotency:
    database: Database
    stored_streams: StoredStreams

    async def look_up(self, operation: Operation, request: ApiRequest) -> IdempotencyKey | Sendable:
        """Return the first request's answer, or else the key under which to store this one's."""
        if not _KEY.fullmatch(sent := request.headers[IDEMPOTENCY_KEY]):
            raise invalid(
                IDEMPOTENCY_KEY, f"`{IDEMPOTENCY_KEY}` must have 1 to 255 printable ASCII characters."
            )
        body_hash = (
            request.upload.hash if request.upload else await offload(request.body.weight, _hash, request)
        )
        key = IdempotencyKey(
            digest(f"{owner_digest(request.caller.key_name)} {sent}", 64),
            lambda: digest(f"{operation.path} {body_hash.hexdigest()}", 64),
        )
        if not (claimed := await self.database.read(read_key, key.id)):
            return key
        if claimed.has_expired:
            return key._replace(replaces=claimed.answer_id)
        if request.upload:
            async for _ in request.upload.chunks(MAX_MESSAGE_BATCH_BYTES):
                pass
        if claimed.request is None:
            raise _gone()
        if claimed.request != key.request():
            message = f"This `{IDEMPOTENCY_KEY}` has been used for another request within the last 24 hours."
            raise ApiError(409, message, param=IDEMPOTENCY_KEY, code="idempotency_key_reused")
        try:
            if operation.retrieve:
                return await operation.retrieve(replace(request, path={"id": claimed.answer_id}))
            if not (stored := await self.stored_streams.find(claimed.answer_id, request.caller)):
                raise _gone()
            stored = await self.stored_streams.confirm(stored)
        except ApiError as error:
            raise _gone() if error.status == 404 else error from None
        if _may_succeed_now(stored):
            return key._replace(replaces=claimed.answer_id)
        request.caller.hold_memory(stored.footprint)
        return await self._join(stored, bool(operation.events and request.body.fields.get("stream")))

    async def is_taken(self, key: IdempotencyKey) -> bool:
        """Return whether another request has claimed a key that was free."""
        claimed = await self.database.read(read_key, key.id)
        return claimed is not None and claimed.answer_id != key.replaces

    async def _join(self, stored: StoredStream, is_streamed: bool) -> Replay | WholeAnswer:
        head = stored.start.head
        if is_streamed and not (stored.events and next(iter(stored.events))[1] == "error"):
            return Replay(stored, 0)
        if stored.start.background and not is_streamed:
            return answer_so_far(stored)
        async with self.stored_streams.follow(stored) as subscription:
            try:
                choices = await subscription.gather(head.choices)
            except ApiError as error:
                error.stream_id = head.id
                raise
        return WholeAnswer(head, choices, sum(stored.footprint + events.json_bytes for events in choices))


def _hash(request: ApiRequest) -> "hashlib._Hash":
    """The order of an object's fields does not count, and nor do spaces."""
    return hashlib.sha256(orjson.dumps(orjson.loads(dumps(request.body.fields)), option=orjson.OPT_SORT_KEYS))


def _may_succeed_now(stored: StoredStream) -> bool:
    """Return whether the first request has failed in such a way that a repeat is to run in its place."""
    if not (stored.events and stored.last and stored.last.is_error):
        return False
    failure = stored.last.payload
    # Only a client that left before its stream had started can have cancelled it like this.
    if failure["message"] == DISCONNECTED.message:
        return True
    is_temporary = failure["status"] == 429 or failure["status"] >= 500
    return is_temporary and all(kind in _BEFORE_OUTPUT for _, kind, _ in stored.events)


def _gone() -> ApiError:
    message = f"The answer to the first request with this `{IDEMPOTENCY_KEY}` has been deleted."
    return ApiError(410, message, param=IDEMPOTENCY_KEY, code="idempotency_key_deleted")
