"""The calls that `tailrace batch` makes to a gateway."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from tailrace.gateway_client import GatewayClient, Unavailable

T = TypeVar("T")
# How long to keep retrying a gateway that has answered before.
RETRY_TIMEOUT_S = 300
RETRY_S = 1


class BatchClient:
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    async def upload(self, file: Path) -> str:
        with file.open("rb") as content:
            form = aiohttp.FormData({"purpose": "batch"})
            form.add_field("file", content, filename=file.name)
            return str((await self._gateway.json("POST", "/v1/files", data=form))["id"])

    async def create(self, file_id: str, endpoint: str, metadata: dict[str, str]) -> dict[str, Any]:
        body = {
            "input_file_id": file_id,
            "endpoint": endpoint,
            "completion_window": "24h",
            "metadata": metadata,
        }
        return await self._gateway.json("POST", "/v1/batches", json=body)

    def batches(self) -> AsyncIterator[dict[str, Any]]:
        """Yield all batches, newest first."""
        return self._gateway.items("/v1/batches", limit=100)

    async def batch(self, batch_id: str) -> dict[str, Any]:
        return await _with_retries(lambda: self._gateway.json("GET", f"/v1/batches/{batch_id}"))

    async def download(self, file_ids: list[str], output: Path) -> None:
        """Concatenate the files into `output`, which is replaced only once all of them have arrived."""
        unfinished = output.with_name(f"{output.name}.part")

        async def fetch_all() -> None:
            with unfinished.open("wb") as target:
                for file_id in file_ids:
                    async with self._gateway.call("GET", f"/v1/files/{file_id}/content") as response:
                        async for chunk in response.content.iter_any():
                            target.write(chunk)

        try:
            await _with_retries(fetch_all)
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)


async def _with_retries(call: Callable[[], Awaitable[T]]) -> T:
    give_up_at = None
    while True:
        try:
            return await call()
        except Unavailable:
            give_up_at = give_up_at or time.monotonic() + RETRY_TIMEOUT_S
            if time.monotonic() > give_up_at:
                raise
            await asyncio.sleep(RETRY_S)
