"""Removes expired files and batches. They are hidden from the moment they expire, even before a sweep."""

import asyncio
import contextlib
from collections.abc import Callable

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.objects import Storage
from tailrace_runtime.clock import now_s
from tailrace_schemas.records.storage import Expiry

SWEEP_INTERVAL_S = 600


async def remove_at(storage: Storage, when_s: int, item_id: str, listed_at: str) -> None:
    """Schedule an item's removal. Call this before writing the item, so a crash leaves nothing behind."""
    await storage.save(_path(when_s, item_id), Expiry(id=item_id, listed_at=listed_at))


async def forget_expiry(storage: Storage, when_s: int, item_id: str) -> None:
    """Remove the expiry record of an item that has been deleted."""
    await storage.remove(_path(when_s, item_id))


def _path(when_s: int, item_id: str) -> str:
    return f"expiry/{when_s:012}-{item_id}"


async def sweep(storage: Storage, until_s: float) -> None:
    for name in await storage.names("expiry"):
        if name > f"{int(until_s):012}":
            return
        if expiry := await storage.load(f"expiry/{name}", Expiry):
            await storage.remove(expiry.listed_at)
            await storage.remove_data(expiry.id)
        await storage.remove(f"expiry/{name}")


async def keep_sweeping(storage: Storage, is_in_charge: Callable[[], bool]) -> None:
    while storage.is_set_up:
        await asyncio.sleep(SWEEP_INTERVAL_S)
        # `Storage` has logged the error, and the next sweep tries again.
        with contextlib.suppress(ApiError):
            if is_in_charge():
                await sweep(storage, now_s())
