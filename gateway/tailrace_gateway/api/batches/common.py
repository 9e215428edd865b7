"""Helpers for the Files API and both batch APIs."""

import logging

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.api.common.operations import ApiRequest, Download
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.batches import Batches, BatchRow
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.objects import READ_BYTES
from tailrace_gateway.streams.queue import WorkQueue, queue_entry
from tailrace_gateway.types import Caller
from tailrace_schemas.records.heartbeats import BATCHES
from tailrace_schemas.records.storage import StoredBatch

log = logging.getLogger("tailrace.gateway")


def not_found(kind: str, item_id: str, param: str = "id") -> ApiError:
    message = f"No {kind} has the id {quoted(item_id)}. It may have expired or been deleted."
    return ApiError(404, message, param=param, code=f"{kind}_not_found")


async def download(request: ApiRequest, store: FileStore, path: str, missing: ApiError) -> Download:
    request.caller.hold_memory(2 * READ_BYTES)
    try:
        return Download(await store.size(path), store.read(path))
    except FileNotFoundError:
        raise missing from None


async def find_batch(request: ApiRequest, batches: Batches) -> BatchRow:
    if row := await batches.get(request.path["id"]):
        return row
    raise not_found("batch", request.path["id"])


async def submit(
    batch: StoredBatch, batches: Batches, queue: WorkQueue, caller: Caller, input_path: str | None = None
) -> BatchRow:
    entry = queue_entry("batch", batch.id, caller)
    entry.expires = batch.expires_at * 1000
    row = await batches.add(batch, entry, input_path, caller.idempotency_key)
    if not any(BATCHES in beat.features for beat in queue.dispatchers):
        log.warning("The batch %s waits, because no `tailrace dispatcher` has the file store", batch.id)
    return row
