"""The calls that `tailrace batch` makes to a gateway."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from tailrace_runtime.errors import UserError

T = TypeVar("T")
# How long to keep retrying a gateway that has answered before.
RETRY_TIMEOUT_S = 300
RETRY_S = 1


class _Unavailable(UserError):
    pass


class BatchClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session, self._url = session, url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}

    async def upload(self, file: Path) -> str:
        with file.open("rb") as content:
            form = aiohttp.FormData({"purpose": "batch"})
            form.add_field("file", content, filename=file.name)
            return str((await self._json("POST", "files", data=form))["id"])

    async def create(self, file_id: str, endpoint: str, metadata: dict[str, str]) -> dict[str, Any]:
        body = {
            "input_file_id": file_id,
            "endpoint": endpoint,
            "completion_window": "24h",
            "metadata": metadata,
        }
        return await self._json("POST", "batches", json=body)

    async def batches(self) -> AsyncIterator[dict[str, Any]]:
        """Yield all batches, newest first."""
        query = {"limit": "100"}
        while True:
            page = await self._json("GET", "batches", params=query)
            for batch in page["data"]:
                yield batch
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    async def batch(self, batch_id: str) -> dict[str, Any]:
        return await _with_retries(lambda: self._json("GET", f"batches/{batch_id}"))

    async def download(self, file_ids: list[str], output: Path) -> None:
        """Concatenate the files into `output`, which is replaced only once all of them have arrived."""
        unfinished = output.with_name(f"{output.name}.part")

        async def fetch_all() -> None:
            with unfinished.open("wb") as target:
                for file_id in file_ids:
                    async with self._call("GET", f"files/{file_id}/content") as response:
                        async for chunk in response.content.iter_any():
                            target.write(chunk)

        try:
            await _with_retries(fetch_all)
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)

    async def _json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        async with self._call(method, path, **options) as response:
            return dict(await response.json())

    @contextlib.asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/v1/{path}"
        try:
            async with self._session.request(method, url, headers=self._headers, **options) as response:
                if not response.ok:
                    kind = _Unavailable if response.status in (429, 502, 503, 504) else UserError
                    raise kind(f"{self._url} answered {response.status}: {await _reason(response)}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Unavailable(
                f"Cannot use the gateway at {self._url} (--url): {str(error) or 'no answer'}."
            ) from None


async def _reason(response: aiohttp.ClientResponse) -> str:
    try:
        return str((await response.json())["error"]["message"])
    except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
        return f"{response.reason}."


async def _with_retries(call: Callable[[], Awaitable[T]]) -> T:
    give_up_at = None
    while True:
        try:
            return await call()
        except _Unavailable:
            give_up_at = give_up_at or time.monotonic() + RETRY_TIMEOUT_S
            if time.monotonic() > give_up_at:
                raise
            await asyncio.sleep(RETRY_S)
