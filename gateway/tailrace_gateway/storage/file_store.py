"""The cluster's own file store.

The store has a marker object, which the database names. A folder that is empty, unmounted or mistyped lacks
it. Then nothing is written to the store, and nothing counts as removed or lost.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage import garbage
from tailrace_gateway.storage.objects import READ_BYTES, Objects
from tailrace_runtime.database.database import Database

log = logging.getLogger("tailrace.gateway")
T = TypeVar("T")


class WrongStore(ApiError):
    def __init__(self, url: str) -> None:
        super().__init__(503, "The file store is not mounted, or is not this cluster's.", code="unavailable")
        # Only the operator gets this, since it names the URL.
        self.advice = (
            f"The store at {url} is empty, or is not the one that this cluster uses. Mount it, or correct "
            "--files-url. To use this one from now on, run `tailrace restore` or `tailrace adopt files`."
        )


def marker_path(files_id: str) -> str:
    return f"markers/{files_id}"


async def write_marker(objects: Objects, files_id: str) -> None:
    async def content() -> AsyncIterator[bytes]:
        yield b"This marks the file store of a Tailrace cluster. Do not remove it.\n"

    await objects.write(marker_path(files_id), content())


class FileStore:
    """Methods raise `ApiError` if the store fails, and `FileNotFoundError` only if it has lost an object."""

    def __init__(self, url: str | None, database: Database) -> None:
        self._objects, self.database = Objects(url) if url else None, database
        # Why the marker could not be read at the last try.
        self.problem: str | None = "the file store has not been opened yet"

    @property
    def is_set_up(self) -> bool:
        return self._objects is not None

    @property
    def objects(self) -> Objects:
        if self._objects is None:
            message = "Files and batches are off. Start the gateways and dispatchers with --files-url."
            raise ApiError(501, message, code="files_unavailable")
        return self._objects

    def check_usable(self) -> None:
        """Raise unless the database lists the store's files, which it does not until they are imported."""
        if self.objects and not self.database.installation.has_files:
            raise ApiError(
                503, "The file store is not open yet; the server's log says why.", code="unavailable"
            )

    async def verify(self) -> None:
        """Raise unless the store has its marker right now."""
        self.check_usable()
        try:
            await self.objects.size(marker_path(self.database.installation.files_id))
        except FileNotFoundError:
            wrong = WrongStore(self.objects.url)
            if self.problem is None:
                log.error("%s", wrong.advice)
            self.problem = wrong.advice
            raise wrong from None
        except ApiError:
            self.problem = "the file store fails"
            raise
        self.problem = None

    @contextlib.asynccontextmanager
    async def new_object(self, item_id: str) -> AsyncIterator[str]:
        """Yield an unused path for `write`. The object is removed again unless `garbage.publish` gets it."""
        path = f"{folder_of(item_id)}{secrets.token_hex(8)}"
        await self.verify()
        await self.database.write(garbage.add_pending, path)
        try:
            yield path
        except BaseException as error:
            with contextlib.suppress(ApiError):
                await asyncio.shield(self.database.write(garbage.discard_pending, path))
                await self.collect_garbage()
            if isinstance(error, garbage.Discarded):
                raise ApiError(503, "The file was not stored; try again.", code="unavailable") from None
            raise

    async def write(self, path: str, chunks: AsyncIterator[bytes]) -> int:
        size = await self.objects.write(path, chunks)
        # Otherwise the object may lie in the empty folder where the store is usually mounted.
        await self.verify()
        return size

    async def size(self, path: str) -> int:
        return await self._unless_absent(partial(self.objects.size, path))

    async def read_range(self, path: str, start: int, end: int) -> bytes:
        return await self._unless_absent(partial(self.objects.read_range, path, start, end))

    async def read(self, path: str) -> AsyncIterator[bytes]:
        """Read an object in ranges, since the store would end one long request that a slow reader delays."""
        size = await self.size(path)
        for start in range(0, size, READ_BYTES):
            yield await self.read_range(path, start, min(start + READ_BYTES, size))

    async def collect_garbage(self) -> None:
        while paths := await self.database.read(garbage.due_paths):
            await self.verify()
            for path in paths:
                await self.objects.remove(path)
            await self.verify()
            await self.database.write(garbage.note_removed, paths)

    async def try_to_collect_garbage(self) -> None:
        """Remove what has been deleted. If that fails, a later sweep does it."""
        with contextlib.suppress(ApiError):
            await self.collect_garbage()

    async def _unless_absent(self, read: Callable[[], Awaitable[T]]) -> T:
        """Let `FileNotFoundError` through only if the marker was there both before and after it."""
        with contextlib.suppress(FileNotFoundError):
            return await read()
        await self.verify()
        try:
            return await read()
        except FileNotFoundError:
            await self.verify()
            raise


def folder_of(item_id: str) -> str:
    return f"data/{item_id}/"
