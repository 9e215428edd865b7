"""The records that start a stream."""

from typing import NamedTuple

from tailrace_gateway.errors import ApiError
from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.encoding.json_size import MAX_HEAVY_VALUES, JsonSize
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.requests import Generate
from tailrace_schemas.records.results import Head, Start
from tailrace_schemas.records.tokens import Opened


class OpeningRecords(NamedTuple):
    # `request` goes to the `requests` topic. `start` goes to `results` if the stream is stored.
    request: bytes
    start: bytes | None
    # The sizes of the head's view and the tool schemas, which stay in memory while the stream runs.
    head_bytes: int
    schema_bytes: int
    # An upper bound on the bytes of images in the two records.
    image_bytes: int

    @property
    def size(self) -> int:
        return len(self.request) + len(self.start or b"")


def head_of(generation: GenerationRequest, opened: Opened) -> Head:
    return Head(
        id=opened.id,
        api=generation.api,
        model=opened.model,
        created=int(opened.t / 1000),
        prompt_tokens=opened.prompt_tokens,
        choices=opened.choices,
        view=generation.view,
    )


def opening_records(
    generation: GenerationRequest, opened: Opened, head: Head, start_by: float, max_start_bytes: int
) -> OpeningRecords:
    request = encode(Generate(opened=opened, job=generation.job(), start_by=start_by))
    has_start = opened.keep and not opened.renewed
    start = start_record(_start(generation, opened, head), max_start_bytes) if has_start else None
    schemas = [tool.parameters for tool in opened.parsing.tools]
    image_bytes = generation.image_bytes + min(generation.image_bytes, len(start or b""))
    return OpeningRecords(request, start, len(encode(head.view)), len(encode(schemas)), image_bytes)


def _start(generation: GenerationRequest, opened: Opened, head: Head) -> Start:
    return Start(
        head=head,
        deadline=opened.deadline,
        key_name=opened.key_name,
        users=[generation.user, *generation.other_users] if generation.user else [],
        resumable=generation.resumable,
        background=generation.background,
        context=generation.context,
    )


def start_record(start: Start, max_bytes: int) -> bytes:
    """Encode a start record and check its size. It holds all earlier turns, so it can outgrow a request."""
    record = encode(start)
    excess = None
    if len(record) > max_bytes:
        excess = f"more than {max_bytes} bytes"
    elif len(record) > MAX_HEAVY_VALUES:  # A shorter record cannot hold too many values.
        excess = JsonSize().add(record).excess
    if excess:
        message = f"What would be stored with this request, earlier turns included, holds {excess}."
        raise ApiError(413, message, code="request_too_large")
    return record
