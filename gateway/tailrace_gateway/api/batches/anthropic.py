"""Anthropic's `/v1/messages/batches`."""

from collections.abc import Mapping
from typing import Any

from tailrace_gateway.api.batches.common import download, find_batch, not_found, submit
from tailrace_gateway.api.batches.inline import InlineRequests
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import page, rfc_3339
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.storage.batches import Batches, BatchRow
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.storage.objects import UPLOAD_MEMORY_BYTES
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS, WorkQueue
from tailrace_runtime.clock import now_s
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.batches import (
    MAX_MESSAGE_BATCH_BYTES,
    DeletedMessageBatch,
    MessageBatch,
    MessageBatchesQuery,
    MessageBatchList,
    MessageBatchRequest,
)
from tailrace_schemas.records.storage import StoredBatch

KEPT_S = 29 * 86_400
_PATH = "/v1/messages/batches"


class MessageBatchesApi:
    def __init__(
        self, settings: StreamSettings, store: FileStore, queue: WorkQueue, keyring: Keyring
    ) -> None:
        self._settings = settings
        self._store = store
        self._queue = queue
        self._keyring = keyring

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST",
                _PATH,
                self.create_message_batch,
                MessageBatch,
                (MessageBatchRequest,),
                uploads="application/json",
                retrieve=self.retrieve_message_batch,
            ),
            Operation("GET", _PATH, self.list_message_batches, MessageBatchList, query=MessageBatchesQuery),
            Operation("GET", f"{_PATH}/{{id}}", self.retrieve_message_batch, MessageBatch),
            Operation("POST", f"{_PATH}/{{id}}/cancel", self.cancel_message_batch, MessageBatch),
            Operation("GET", f"{_PATH}/{{id}}/results", self.message_batch_results, None, downloads=True),
            Operation("DELETE", f"{_PATH}/{{id}}", self.delete_message_batch, DeletedMessageBatch),
        ]

    async def create_message_batch(self, request: ApiRequest) -> Outcome:
        """Queue a batch of Messages requests."""
        assert request.upload is not None
        batches, caller = self._batches(request), request.caller
        self._keyring.allowance(caller.key_name).pay_for_request(0, 0)
        caller.hold_memory(UPLOAD_MEMORY_BYTES)
        batch_id, now = new_id(batches.prefix), now_s()
        requests = InlineRequests(self._settings.max_body_bytes, caller.hold_memory)
        async with self._store.new_object(batch_id) as path:
            await self._store.write(path, requests.lines(request.upload.chunks(MAX_MESSAGE_BATCH_BYTES)))
            batch = StoredBatch(
                id=batch_id,
                api="anthropic",
                endpoint="/v1/messages",
                created_at=now,
                expires_at=now + LONGEST_WAIT_MS // 1000,
                kept_until=now + KEPT_S,
                requests=requests.count,
                output_lifetime_s=KEPT_S,
            )
            return _shown(await submit(batch, batches, self._queue, caller, path), request)

    async def list_message_batches(self, request: ApiRequest) -> Outcome:
        """List this key's message batches, the newest first."""
        query, batches = parse(MessageBatchesQuery, dict(request.query)), self._batches(request)
        if query.before_id:
            found = await batches.newer_than(query.before_id, query.limit + 1)
        else:
            found = await batches.older_than(query.after_id, query.limit + 1)
        rows = sorted(found[: query.limit], key=lambda row: row.batch.id, reverse=True)
        return page([_shown(row, request) for row in rows], len(found) > query.limit)

    async def retrieve_message_batch(self, request: ApiRequest) -> dict[str, Any]:
        """Get the status of a message batch."""
        return _shown(await find_batch(request, self._batches(request)), request)

    async def cancel_message_batch(self, request: ApiRequest) -> Outcome:
        """Cancel a message batch, and keep its finished results."""
        batches = self._batches(request)
        return _shown(await batches.cancel(await find_batch(request, batches)), request)

    async def message_batch_results(self, request: ApiRequest) -> Outcome:
        """Get the results of a message batch that has ended, in any order."""
        row = await self._ended(request, "It has results only then.")
        if not row.results_path:
            raise not_found("batch", row.batch.id)
        return await download(request, self._store, row.results_path, not_found("batch", row.batch.id))

    async def delete_message_batch(self, request: ApiRequest) -> Outcome:
        """Delete a message batch that has ended."""
        batch_id = (await self._ended(request, "Cancel it first.")).batch.id
        await self._batches(request).delete(batch_id)
        return {"id": batch_id, "message_batch_id": batch_id, "type": "message_batch_deleted"}

    def _batches(self, request: ApiRequest) -> Batches:
        return Batches(self._store, request.caller.key_name, "anthropic")

    async def _ended(self, request: ApiRequest, advice: str) -> BatchRow:
        if not (row := await find_batch(request, self._batches(request))).has_ended:
            raise invalid("id", f"The batch has not ended. {advice}")
        return row


def _shown(row: BatchRow, request: ApiRequest) -> dict[str, Any]:
    asked, has_ended = row.batch, row.has_ended
    counts = row.state.counts if has_ended else {"processing": asked.requests}
    return {
        "id": asked.id,
        "type": "message_batch",
        "processing_status": "ended" if has_ended else "canceling" if row.cancelled_at else "in_progress",
        "request_counts": {
            kind: counts.get(kind, 0)
            for kind in ("processing", "succeeded", "errored", "canceled", "expired")
        },
        "created_at": rfc_3339(asked.created_at),
        "expires_at": rfc_3339(asked.expires_at),
        "ended_at": rfc_3339(max(row.state.times.values())) if has_ended else None,
        "cancel_initiated_at": rfc_3339(row.cancelled_at) if row.cancelled_at else None,
        "archived_at": None,
        "results_url": f"{_own_address(request.headers)}{_PATH}/{asked.id}/results" if has_ended else None,
    }


def _own_address(headers: Mapping[str, str]) -> str:
    """Return the gateway's base URL as this client sees it. In a chain of proxies, the first one counts."""

    def forwarded(name: str) -> str:
        return headers.get(f"X-Forwarded-{name}", "").partition(",")[0].strip()

    host = forwarded("Host") or headers.get("Host")
    return f"{forwarded('Proto') or 'http'}://{host}{forwarded('Prefix').rstrip('/')}" if host else ""
