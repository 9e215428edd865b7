"""`/v1/files`."""

from collections.abc import AsyncIterator
from typing import Any

from tailrace_gateway.api.batches.common import download, not_found
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import ApiRequest, FormField, Operation, Outcome
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import page
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.file_store import FileStore
from tailrace_gateway.storage.files import FILE_PREFIX, FileRow, Files
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.storage.objects import UPLOAD_MEMORY_BYTES
from tailrace_runtime.clock import now_s
from tailrace_runtime.encoding.json_values import well_formed
from tailrace_schemas.api.batches import (
    MAX_FILE_BYTES,
    DeletedFile,
    FileForm,
    FileList,
    FileObject,
    FilesQuery,
)
from tailrace_schemas.records.storage import StoredFile

MAX_FIELD_BYTES = 1024
MAX_FIELDS = 16
MAX_FILENAME_LENGTH = 255
# An upload may exceed the file's limit by this much, for the form's other fields and its boundaries.
_FORM_BYTES = 64 << 10


class FilesApi:
    def __init__(self, store: FileStore) -> None:
        self._store = store

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/files", self.create_file, FileObject, (FileForm,), uploads="multipart/form-data"
            ),
            Operation("GET", "/v1/files", self.list_files, FileList, query=FilesQuery),
            Operation("GET", "/v1/files/{id}", self.retrieve_file, FileObject),
            Operation("GET", "/v1/files/{id}/content", self.download_file, None, downloads=True),
            Operation("DELETE", "/v1/files/{id}", self.delete_file, DeletedFile),
        ]

    async def create_file(self, request: ApiRequest) -> Outcome:
        """Upload a file of JSON Lines for a batch."""
        files, file_id = self._files(request), new_id(FILE_PREFIX)
        request.caller.hold_memory(UPLOAD_MEMORY_BYTES)
        async with self._store.new_object(file_id) as path:
            form, size = await _receive(request, self._store, path)
            now = now_s()
            file = StoredFile(
                id=file_id,
                bytes=size,
                filename=form.file,
                purpose=form.purpose,
                created_at=now,
                expires_at=now + form.seconds,
            )
            await files.publish(file, path)
        return _shown(file)

    async def list_files(self, request: ApiRequest) -> Outcome:
        """List this key's files."""
        query, files = parse(FilesQuery, dict(request.query)), self._files(request)
        found = await files.page(
            query.after, query.limit + 1, purpose=query.purpose, newest_first=query.order == "desc"
        )
        data = [_shown(file) for file in found[: query.limit]]
        return {"object": "list", **page(data, len(found) > query.limit)}

    async def retrieve_file(self, request: ApiRequest) -> Outcome:
        """Describe a file."""
        return _shown((await self._find(request)).file)

    async def download_file(self, request: ApiRequest) -> Outcome:
        """Get a file's content."""
        file, _, path = await self._find(request)
        return await download(request, self._store, path, not_found("file", file.id))

    async def delete_file(self, request: ApiRequest) -> Outcome:
        """Delete a file. A batch that has started continues with its own copy."""
        file = (await self._find(request)).file
        await self._files(request).delete(file.id)
        return {"id": file.id, "object": "file", "deleted": True}

    def _files(self, request: ApiRequest) -> Files:
        return Files(self._store, request.caller.key_name)

    async def _find(self, request: ApiRequest) -> FileRow:
        if file := await self._files(request).get(request.path["id"]):
            return file
        raise not_found("file", request.path["id"])


async def _receive(request: ApiRequest, store: FileStore, path: str) -> tuple[FileForm, int]:
    assert request.upload is not None
    fields: dict[str, str] = {}
    size = 0
    async for field in request.upload.fields(MAX_FILE_BYTES + _FORM_BYTES):
        if field.name in fields or len(fields) == MAX_FIELDS:
            raise invalid(field.name[:64], f"The form repeats a field, or has more than {MAX_FIELDS}.")
        if field.name == "file":
            fields["file"] = well_formed(field.filename or "upload")[:MAX_FILENAME_LENGTH]
            size = await store.write(path, _within(field, MAX_FILE_BYTES))
        else:
            value = b"".join([chunk async for chunk in _within(field, MAX_FIELD_BYTES)])
            fields[field.name] = value.decode(errors="replace")
    return parse(FileForm, fields), size


async def _within(field: FormField, max_bytes: int) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in field.chunks:
        size += len(chunk)
        if size > max_bytes:
            name = field.name[:64]
            raise ApiError(413, f"`{name}` is over {max_bytes} bytes.", param=name, code="request_too_large")
        yield chunk


def _shown(file: StoredFile) -> dict[str, Any]:
    return {**file.model_dump(exclude={"v"}), "object": "file", "status": "processed"}
