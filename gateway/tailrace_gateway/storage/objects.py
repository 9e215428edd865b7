"""The object store that `--files-url` names. It holds only bytes, and the database says what they are."""

import asyncio
import contextlib
import glob
import logging
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from tailrace_gateway.errors import ApiError
from tailrace_runtime.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger("tailrace.gateway")
READ_BYTES = 1 << 20
# This is the smallest part that S3 accepts in a multipart upload.
PART_BYTES = 5 << 20
PARTS_IN_FLIGHT = 2
UPLOAD_MEMORY_BYTES = PART_BYTES * (PARTS_IN_FLIGHT + 1)


class Objects:
    """Methods raise `ApiError` if the store fails. Reading a missing object raises `FileNotFoundError`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.folder = Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None
        # A folder is opened when it is first used, since it may not exist yet.
        self._opened = None if self.folder else _open(url)

    def create_folder(self) -> None:
        try:
            if self.folder:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use --files-url {self.url}: {error.strerror}.") from None

    async def write(self, path: str, chunks: AsyncIterator[bytes]) -> int:
        """Write an object atomically and durably, and return its size."""
        size, failure = 0, None

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size, failure
            try:
                async for chunk in chunks:
                    size += len(chunk)
                    yield chunk
            except Exception as error:
                failure = error
                raise

        try:
            with _as_api_errors(may_be_missing=False):
                await self._store.put_async(
                    path, counted(), chunk_size=PART_BYTES, max_concurrency=PARTS_IN_FLIGHT
                )
                if self.folder:
                    await asyncio.to_thread(_sync, self.folder, Path(path))
        except Exception:
            if failure:
                raise failure from None
            raise
        return size

    async def size(self, path: str) -> int:
        with _as_api_errors():
            return (await self._store.head_async(path))["size"]

    async def read_range(self, path: str, start: int, end: int) -> bytes:
        with _as_api_errors():
            return bytes(await self._store.get_range_async(path, start=start, end=end))

    async def read_whole(self, path: str) -> bytes:
        with _as_api_errors():
            return bytes(await (await self._store.get_async(path)).bytes_async())

    async def paths(self, folder: str) -> list[str]:
        """Return the paths below a folder, sorted."""
        with _as_api_errors(may_be_missing=False):
            listing = self._store.list(folder, chunk_size=1000)
            return sorted([one["path"] async for some in listing for one in some])

    async def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_api_errors():
            if self.folder:
                await asyncio.to_thread(_remove_drafts, self.folder / path)
            await self._store.delete_async(path)

    @property
    def _store(self) -> "ObjectStore":
        if self._opened is None:
            if not (self.folder and self.folder.is_dir()):
                raise FileNotFoundError(f"{self.folder} is not a folder")
            self._opened = _open(self.url)
        return self._opened


def _open(url: str) -> "ObjectStore":
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    try:
        return from_url(url, automatic_cleanup=True) if url.startswith("file:") else from_url(url)
    except (BaseError, OSError, ValueError) as error:
        raise UserError(f"Cannot use --files-url {url}: {str(error).splitlines()[0]}.") from None


def _sync(root: Path, path: Path) -> None:
    """Make a new file and its folders outlast a power cut. obstore only renames the file into place."""
    for part in (path, *path.parents):
        descriptor = os.open(root / part, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_drafts(file: Path) -> None:
    """Remove `NAME#1`, which a killed writer leaves, and which obstore neither lists nor removes."""
    for draft in file.parent.glob(f"{glob.escape(file.name)}#*"):
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _as_api_errors(*, may_be_missing: bool = True) -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError) as error:
        if may_be_missing and isinstance(error, FileNotFoundError):
            raise
        log.error("The store of --files-url failed: %s", str(error).partition("\n")[0])
        raise ApiError(503, "The file store failed; the server's log says why.", code="unavailable") from None
