"""One API key's files."""

from collections.abc import AsyncIterator

from tailrace_gateway.storage.expiry import forget_expiry, remove_at
from tailrace_gateway.storage.objects import Storage, data_path, id_time_s, is_id, listing_prefix
from tailrace_runtime.clock import now_s
from tailrace_schemas.records.storage import StoredFile

FILE_PREFIX, FILES_LISTING = "file-", "files"
LONGEST_LIFE_S = 30 * 86_400


def content_path(file_id: str) -> str:
    return data_path(file_id, "content")


class Files:
    def __init__(self, storage: Storage, key_name: str | None) -> None:
        storage.check_set_up()
        self._storage, self._listing_prefix = storage, listing_prefix(FILES_LISTING, key_name)

    async def write(self, file_id: str, chunks: AsyncIterator[bytes]) -> int:
        """Write a file's content and return its size. The file is invisible until `publish`."""
        await remove_at(
            self._storage, id_time_s(file_id) + LONGEST_LIFE_S, file_id, f"{self._listing_prefix}/{file_id}"
        )
        return await self._storage.write(content_path(file_id), chunks)

    async def publish(self, file: StoredFile) -> None:
        path = f"{self._listing_prefix}/{file.id}"
        if file.expires_at - file.created_at < LONGEST_LIFE_S:
            await remove_at(self._storage, file.expires_at, file.id, path)
        await self._storage.save(path, file)

    async def get(self, file_id: str) -> StoredFile | None:
        if not is_id(file_id, FILE_PREFIX):
            return None
        file = await self._storage.load(f"{self._listing_prefix}/{file_id}", StoredFile)
        return file if file and now_s() < file.expires_at else None

    async def ids(self) -> list[str]:
        """Return the file ids, oldest first. Some may have expired."""
        return await self._storage.names(self._listing_prefix)

    async def delete(self, file_id: str) -> None:
        """Delete the content first, so that the file can be found and deleted again if the store fails."""
        path = f"{self._listing_prefix}/{file_id}"
        file = await self._storage.load(path, StoredFile)
        await self._storage.remove_data(file_id)
        await self._storage.remove(path)
        for when_s in {id_time_s(file_id) + LONGEST_LIFE_S, *([file.expires_at] if file else [])}:
            await forget_expiry(self._storage, when_s, file_id)
