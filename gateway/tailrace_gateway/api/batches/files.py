"""`/v1/files`."""

from collections.abc import AsyncIterator
from typing import Any

from tailrace_gateway.api.batches.common import download, first_found, not_found, page
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import FormField, Inquiry, Operation, Outcome
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.files import FILE_PREFIX, Files, content_path
from tailrace_gateway.storage.objects import UPLOAD_MEMORY_BYTES, new_id
from tailrace_runtime.clock import now_s
from tailrace_runtime.json.values import well_formed
from tailrace_schemas.api.batches import (
    MAX_FILE_BYTES,
    DeletedFile,
    FileForm,
    FileList,
    FileObject,
    FilesQuery,
)
from tailrace_schemas.storage import StoredFile

MAX_FIELD_BYTES = 1024
MAX_FIELDS = 16
MAX_FILENAME_LENGTH = 255
# For the form's other fields, and its boundaries.
_FORM_BYTES = 64 << 10


async def create_file(inquiry: Inquiry) -> Outcome:
    """Upload a file of JSON Lines for a batch."""
    files, file_id = _files(inquiry), new_id(FILE_PREFIX)
    inquiry.caller.hold_memory(UPLOAD_MEMORY_BYTES)
    try:
        form, size = await _receive(inquiry, files, file_id)
    except ApiError:
        await files.delete(file_id)
        raise
    now = now_s()
    file = StoredFile(
        id=file_id,
        bytes=size,
        filename=form.file,
        purpose=form.purpose,
        created_at=now,
        expires_at=now + form.seconds,
    )
    await files.publish(file)
    return _shown(file)


async def _receive(inquiry: Inquiry, files: Files, file_id: str) -> tuple[FileForm, int]:
    assert inquiry.upload is not None
    fields: dict[str, str] = {}
    size = 0
    async for field in inquiry.upload.fields(MAX_FILE_BYTES + _FORM_BYTES):
        if field.name in fields or len(fields) == MAX_FIELDS:
            raise invalid(field.name[:64], f"The form repeats a field, or has more than {MAX_FIELDS}.")
        if field.name == "file":
            fields["file"] = well_formed(field.filename or "upload")[:MAX_FILENAME_LENGTH]
            size = await files.write(file_id, _within(field, MAX_FILE_BYTES))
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


async def list_files(inquiry: Inquiry) -> Outcome:
    """List this key's files."""
    query, files = parse(FilesQuery, dict(inquiry.query)), _files(inquiry)
    ids = await files.ids()
    if query.order == "desc":
        ids = [one for one in reversed(ids) if not query.after or one < query.after]
    else:
        ids = [one for one in ids if not query.after or one > query.after]

    async def wanted(file_id: str) -> StoredFile | None:
        file = await files.get(file_id)
        return file if file and query.purpose in (None, file.purpose) else None

    found = await first_found(ids, wanted, query.limit + 1)
    return {
        "object": "list",
        **page([_shown(file) for file in found[: query.limit]], len(found) > query.limit),
    }


async def retrieve_file(inquiry: Inquiry) -> Outcome:
    """Describe a file."""
    return _shown(await _find(inquiry))


async def download_file(inquiry: Inquiry) -> Outcome:
    """Get a file's content."""
    file = await _find(inquiry)
    return await download(inquiry, content_path(file.id), not_found("file", file.id))


async def delete_file(inquiry: Inquiry) -> Outcome:
    """Delete a file. A batch that has begun has a copy, and goes on."""
    file = await _find(inquiry)
    await _files(inquiry).delete(file.id)
    return {"id": file.id, "object": "file", "deleted": True}


def _files(inquiry: Inquiry) -> Files:
    return Files(inquiry.hub.storage, inquiry.caller.key_name)


async def _find(inquiry: Inquiry) -> StoredFile:
    if file := await _files(inquiry).get(inquiry.path["id"]):
        return file
    raise not_found("file", inquiry.path["id"])


def _shown(file: StoredFile) -> dict[str, Any]:
    return {**file.model_dump(exclude={"v"}), "object": "file", "status": "processed"}


OPERATIONS = [
    Operation("POST", "/v1/files", create_file, FileObject, (FileForm,), uploads="multipart/form-data"),
    Operation("GET", "/v1/files", list_files, FileList, query=FilesQuery),
    Operation("GET", "/v1/files/{id}", retrieve_file, FileObject),
    Operation("GET", "/v1/files/{id}/content", download_file, None, downloads=True),
    Operation("DELETE", "/v1/files/{id}", delete_file, DeletedFile),
]
