"""The object store that `--files-url` names.

files/OWNER/ID, batches/OWNER/ID, message-batches/OWNER/ID    each item's metadata, used for listing
data/ID/NAME                                                  its content, state, results and streams
expiry/TIME-ID                                                what to remove at that time
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel

from tailrace_gateway.errors import ApiError
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import decode, encode, validate
from tailrace_runtime.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger("tailrace.gateway")
M = TypeVar("M", bound=BaseModel)
READ_BYTES = 1 << 20
# This is the smallest part that S3 accepts in a multipart upload.
PART_BYTES = 5 << 20
PARTS_IN_FLIGHT = 2
UPLOAD_MEMORY_BYTES = PART_BYTES * (PARTS_IN_FLIGHT + 1)
_ID = re.compile(r"[a-z]{1,8}[-_][0-9a-f]{35}")


def new_id(prefix: str, t: float | None = None, seed: str | None = None) -> str:
    """Return an id that sorts by time. The same time and seed give the same id again."""
    rest = hashlib.sha256(seed.encode()).hexdigest()[:24] if seed else secrets.token_hex(12)
    return f"{prefix}{int(t or now_ms()):011x}{rest}"


def is_id(text: str, prefix: str) -> bool:
    """Return whether the text is a well-formed id. Only such text may go into a path."""
    return text.startswith(prefix) and _ID.fullmatch(text) is not None


def id_time_s(item_id: str) -> int:
    return int(item_id[-35:-24], 16) // 1000


class KeyHash(str):
    """An API key's name as it appears in paths. This package accepts it wherever it takes a key's name."""

    @classmethod
    def of(cls, key_name: str | None) -> "KeyHash":
        """Hash a key's name, since the name may contain any character."""
        if isinstance(key_name, KeyHash):
            return key_name
        return cls("open" if key_name is None else hashlib.sha256(key_name.encode()).hexdigest()[:32])


def listing_prefix(kind: str, key_name: str | None) -> str:
    """Return the path under which a key's files or batches are listed."""
    return f"{kind}/{KeyHash.of(key_name)}"


def data_path(item_id: str, name: str) -> str:
    return f"data/{item_id}/{name}"


class Storage:
    """The object store. Methods raise `ApiError` if it fails, or `FileNotFoundError` for a missing path."""

    def __init__(self, url: str | None) -> None:
        self._opened = _open(url) if url else None

    @property
    def is_set_up(self) -> bool:
        return self._opened is not None

    @property
    def _store(self) -> "ObjectStore":
        self.check_set_up()
        assert self._opened is not None
        return self._opened

    def check_set_up(self) -> None:
        if not self.is_set_up:
            message = "Files and batches are off. Start the gateways and dispatchers with --files-url."
            raise ApiError(501, message, code="files_unavailable")

    async def save(self, path: str, content: bytes | BaseModel) -> None:
        with _as_api_errors():
            await self._store.put_async(path, encode(content) if isinstance(content, BaseModel) else content)

    async def load(self, path: str, model: type[M]) -> M | None:
        try:
            with _as_api_errors():
                content = await (await self._store.get_async(path)).bytes_async()
        except FileNotFoundError:
            return None
        return validate(model, decode(bytes(content)))

    async def write(self, path: str, chunks: AsyncIterator[bytes]) -> int:
        """Write an object atomically, and return its size."""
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
            with _as_api_errors():
                await self._store.put_async(
                    path, counted(), chunk_size=PART_BYTES, max_concurrency=PARTS_IN_FLIGHT
                )
        except Exception:
            if failure:
                raise failure from None
            raise
        return size

    async def size(self, path: str) -> int:
        with _as_api_errors():
            return (await self._store.head_async(path))["size"]

    async def read(self, path: str) -> AsyncIterator[bytes]:
        """Read an object in ranges, since the store would end one long request that a slow reader delays."""
        size = await self.size(path)
        for start in range(0, size, READ_BYTES):
            yield await self.read_range(path, start, min(start + READ_BYTES, size))

    async def read_range(self, path: str, start: int, end: int) -> bytes:
        with _as_api_errors():
            return bytes(await self._store.get_range_async(path, start=start, end=end))

    async def names(self, folder: str) -> list[str]:
        """Return the names in a folder, sorted. The store's own listing may be in any order."""
        with _as_api_errors():
            found = [one["path"] async for some in self._store.list(folder, chunk_size=1000) for one in some]
        return sorted(path.removeprefix(f"{folder}/") for path in found)

    async def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_api_errors():
            await self._store.delete_async(path)

    async def remove_data(self, item_id: str, prefix: str = "") -> None:
        for name in await self.names(f"data/{item_id}"):
            if name.startswith(prefix):
                await self.remove(data_path(item_id, name))
        # A killed writer leaves `NAME#1` in a folder, which the store neither lists nor removes.
        if not prefix and isinstance(root := getattr(self._store, "prefix", None), Path):
            await asyncio.to_thread(shutil.rmtree, root / "data" / item_id, ignore_errors=True)


def _open(url: str) -> "ObjectStore":
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    try:
        return from_url(url, automatic_cleanup=True, mkdir=True) if url.startswith("file:") else from_url(url)
    except (BaseError, OSError, ValueError) as error:
        raise UserError(f"Cannot use --files-url {url}: {str(error).splitlines()[0]}.") from None


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except FileNotFoundError:
        raise
    except (BaseError, OSError) as error:
        log.error("The store of --files-url failed: %s", str(error).partition("\n")[0])
        raise ApiError(503, "The file store failed; the server's log says why.", code="unavailable") from None
