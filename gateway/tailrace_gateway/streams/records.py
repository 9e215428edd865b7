"""The records that start a stream."""

from typing import NamedTuple

from tailrace_gateway.errors import ApiError
from tailrace_gateway.types import Order
from tailrace_runtime.codec import encode
from tailrace_runtime.json.extent import MAX_HEAVY_VALUES, Extent
from tailrace_schemas.requests import Generate
from tailrace_schemas.results import Head, Start
from tailrace_schemas.tokens import Opened


class OpeningRecords(NamedTuple):
    # For `requests`, and for `results` if the stream is kept.
    request: bytes
    start: bytes | None
    # Of the two things that the gateway remembers while the stream runs.
    head_bytes: int
    schema_bytes: int
    # Of their size, at most so much is images.
    image_bytes: int

    @property
    def size(self) -> int:
        return len(self.request) + len(self.start or b"")


def head_of(order: Order, opened: Opened) -> Head:
    return Head(
        id=opened.id,
        api=order.api,
        model=opened.model,
        created=int(opened.t / 1000),
        prompt_tokens=opened.prompt_tokens,
        choices=opened.choices,
        view=order.view,
    )


def opening_records(
    order: Order, opened: Opened, head: Head, start_by: float, max_start_bytes: int
) -> OpeningRecords:
    request = encode(Generate(opened=opened, job=order.job(), start_by=start_by))
    has_start = opened.keep and not opened.renewed
    start = start_record(_start(order, opened, head), max_start_bytes) if has_start else None
    schemas = [tool.parameters for tool in opened.parsing.tools]
    image_bytes = order.image_bytes + min(order.image_bytes, len(start or b""))
    return OpeningRecords(request, start, len(encode(head.view)), len(encode(schemas)), image_bytes)


def _start(order: Order, opened: Opened, head: Head) -> Start:
    return Start(
        head=head,
        deadline=opened.deadline,
        key_name=opened.key_name,
        users=[order.user, *order.other_users] if order.user else [],
        resumable=order.resumable,
        background=order.background,
        context=order.context,
    )


def start_record(start: Start, max_bytes: int) -> bytes:
    """A response keeps all earlier turns, so small requests can add up to a huge record."""
    record = encode(start)
    excess = None
    if len(record) > max_bytes:
        excess = f"more than {max_bytes} bytes"
    elif len(record) > MAX_HEAVY_VALUES:  # A shorter one cannot hold too many.
        excess = Extent().add(record).excess
    if excess:
        message = f"What would be stored with this request, earlier turns included, holds {excess}."
        raise ApiError(413, message, code="request_too_large")
    return record
