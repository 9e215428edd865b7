"""`/v1/batches`."""

from typing import Any

from tailrace_gateway.api.batches.common import find_batch, not_found, submit
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import page
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.storage.batches import Batches, BatchRow
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.files import LONGEST_LIFE_S, Files
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.streams.queue import LONGEST_WAIT_MS, WorkQueue
from tailrace_runtime.clock import now_s
from tailrace_schemas.api.batches import Batch, BatchesQuery, BatchList, BatchRequest
from tailrace_schemas.records.storage import StoredBatch

# A batch's status is the first one in this list that it has reached.
_STATUSES = ("failed", "cancelled", "expired", "completed", "cancelling", "finalizing", "in_progress")


class BatchesApi:
    def __init__(self, store: FileStore, queue: WorkQueue, keyring: Keyring) -> None:
        self._store = store
        self._queue = queue
        self._keyring = keyring

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/batches", self.create_batch, Batch, (BatchRequest,), retrieve=self.retrieve_batch
            ),
            Operation("GET", "/v1/batches", self.list_batches, BatchList, query=BatchesQuery),
            Operation("GET", "/v1/batches/{id}", self.retrieve_batch, Batch),
            Operation("POST", "/v1/batches/{id}/cancel", self.cancel_batch, Batch),
        ]

    async def create_batch(self, request: ApiRequest) -> Outcome:
        """Queue the requests of a file."""
        batches = self._batches(request)
        asked = await request.body.parse(BatchRequest)
        if not (found := await Files(self._store, request.caller.key_name).get(asked.input_file_id)):
            raise not_found("file", asked.input_file_id, "input_file_id")
        if found.file.purpose != "batch":
            raise invalid("input_file_id", "That file holds a batch's results, and not its requests.")
        self._keyring.allowance(request.caller.key_name).pay_for_request(0, 0)
        now = now_s()
        expires_at = now + LONGEST_WAIT_MS // 1000
        lifetime = asked.output_expires_after
        batch = StoredBatch(
            id=new_id(batches.prefix),
            api="openai",
            endpoint=asked.endpoint,
            created_at=now,
            expires_at=expires_at,
            kept_until=expires_at + LONGEST_LIFE_S,
            input_file_id=found.file.id,
            metadata=asked.metadata,
            output_lifetime_s=lifetime.seconds if lifetime else LONGEST_LIFE_S,
        )
        return _shown(await submit(batch, batches, self._queue, request.caller))

    async def list_batches(self, request: ApiRequest) -> Outcome:
        """List this key's batches, the newest first."""
        query, batches = parse(BatchesQuery, dict(request.query)), self._batches(request)
        found = await batches.older_than(query.after, query.limit + 1)
        data = [_shown(row) for row in found[: query.limit]]
        return {"object": "list", **page(data, len(found) > query.limit)}

    async def retrieve_batch(self, request: ApiRequest) -> dict[str, Any]:
        """Get the status and progress of a batch."""
        return _shown(await find_batch(request, self._batches(request)))

    async def cancel_batch(self, request: ApiRequest) -> Outcome:
        """Cancel a batch, and keep its finished results."""
        batches = self._batches(request)
        return _shown(await batches.cancel(await find_batch(request, batches)))

    def _batches(self, request: ApiRequest) -> Batches:
        return Batches(self._store, request.caller.key_name, "openai")


def _shown(row: BatchRow) -> dict[str, Any]:
    asked, state, counts = row.batch, row.state, row.state.counts
    times = state.times | ({"cancelling": row.cancelled_at} if row.cancelled_at else {})
    prompt, completion = counts.get("prompt_tokens", 0), counts.get("completion_tokens", 0)
    errors = [error.model_dump() for error in state.errors]
    return {
        **asked.model_dump(
            include={"id", "endpoint", "input_file_id", "created_at", "expires_at", "metadata"}
        ),
        "object": "batch",
        "completion_window": "24h",
        "status": next((status for status in _STATUSES if status in times), "validating"),
        **{f"{status}_at": times.get(status) for status in _STATUSES},
        "output_file_id": state.output_file_id,
        "error_file_id": state.error_file_id,
        "errors": {"object": "list", "data": errors} if errors else None,
        "request_counts": {
            "total": counts.get("total", asked.requests),
            "completed": counts.get("succeeded", 0),
            "failed": sum(counts.get(kind, 0) for kind in ("errored", "canceled", "expired")),
        },
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": counts.get("cached_tokens", 0)},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": counts.get("reasoning_tokens", 0)},
            "total_tokens": prompt + completion,
        },
    }
