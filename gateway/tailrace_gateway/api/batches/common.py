"""Helpers for the Files API and both batch APIs."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.api.common.operations import ApiRequest, Download
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.batches import Batches, BatchView
from tailrace_gateway.storage.objects import READ_BYTES, Storage
from tailrace_gateway.streams.queue import WorkQueue, queue_entry
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_s
from tailrace_schemas.records.storage import BatchState, StoredBatch

log = logging.getLogger("tailrace.gateway")
T = TypeVar("T")
READS_AT_ONCE = 16


def not_found(kind: str, item_id: str, param: str = "id") -> ApiError:
    message = f"No {kind} has the id {quoted(item_id)}. It may have expired or been deleted."
    return ApiError(404, message, param=param, code=f"{kind}_not_found")


async def first_found(ids: list[str], get: Callable[[str], Awaitable[T | None]], most: int) -> list[T]:
    found: list[T] = []
    for start in range(0, len(ids), READS_AT_ONCE):
        found += filter(None, await asyncio.gather(*map(get, ids[start : start + READS_AT_ONCE])))
        if len(found) >= most:
            break
    return found[:most]


def page(data: list[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"data": data, "first_id": first, "last_id": last, "has_more": has_more}


async def download(request: ApiRequest, storage: Storage, path: str, missing: ApiError) -> Download:
    request.caller.hold_memory(2 * READ_BYTES)
    try:
        return Download(await storage.size(path), storage.read(path))
    except FileNotFoundError:
        raise missing from None


async def find_batch(request: ApiRequest, batches: Batches) -> BatchView:
    if view := await batches.get(request.path["id"]):
        return view
    raise not_found("batch", request.path["id"])


async def submit(batch: StoredBatch, batches: Batches, queue: WorkQueue, caller: Caller) -> BatchView:
    """Queue the batch first, so that every visible batch runs. Its dispatcher waits until it is published."""
    await _enqueue(batch, queue, caller, cancelled=False)
    await batches.publish(batch)
    if not queue.is_served:
        log.warning("The batch %s waits, because no `tailrace dispatcher` is running", batch.id)
    return BatchView(batch, BatchState(), has_ended=False, cancelled_at=None)


async def cancel(request: ApiRequest, batches: Batches, queue: WorkQueue) -> BatchView:
    """Cancel the batch, unless it has ended, is finalizing or is already cancelled."""
    view = await find_batch(request, batches)
    if view.has_ended or view.cancelled_at or "finalizing" in view.state.times:
        return view
    await _enqueue(view.batch, queue, request.caller, cancelled=True)
    at = now_s()
    # This note is only for display, until the dispatcher records the cancellation itself.
    with contextlib.suppress(ApiError):
        await batches.note_cancellation(view.batch.id, at)
    return view._replace(cancelled_at=at)


async def _enqueue(batch: StoredBatch, queue: WorkQueue, caller: Caller, *, cancelled: bool) -> None:
    queue.check_usable()
    entry = queue_entry("batch", batch.id, caller)
    entry.expires, entry.cancelled = batch.expires_at * 1000, cancelled
    await queue.add(entry)
