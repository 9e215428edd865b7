"""The records that start a stream."""

from typing import NamedTuple

from tailrace_gateway.storage.stream_store import NewStream, stream_row
from tailrace_gateway.streams.chains import Link
from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.requests import Generate
from tailrace_schemas.records.results import Head, Start
from tailrace_schemas.records.tokens import Opened


class OpeningRecords(NamedTuple):
    head: Head
    # `request` goes to the `requests` topic. `stored` goes to the database if the stream is stored.
    request: bytes
    stored: NewStream | None
    # The sizes of the head's view and the tool schemas, which stay in memory while the stream runs.
    head_bytes: int
    schema_bytes: int
    # An upper bound on the bytes of images in the two records.
    image_bytes: int

    @property
    def size(self) -> int:
        return len(self.request) + (self.stored.size if self.stored else 0)


def opening_records(
    generation: GenerationRequest, opened: Opened, start_by: float, link: Link | None
) -> OpeningRecords:
    head = Head(
        id=opened.id,
        api=generation.api,
        model=generation.model.asked_name,
        created=int(opened.t / 1000),
        prompt_tokens=opened.prompt_tokens,
        choices=opened.choices,
        view=generation.view,
    )
    prefix = link.prefix if link else None
    job = generation.job(prefix.tokens if prefix else 0)
    request = encode(
        Generate(opened=opened, job=job, start_by=start_by, prefix=prefix, may_be_prefix=bool(link))
    )
    stored = _new_stream(generation, opened, head) if opened.keep and not opened.renewed else None
    schemas = [tool.parameters for tool in opened.parsing.tools]
    image_bytes = generation.image_bytes + (stored.turn.image_bytes if stored and stored.turn else 0)
    return OpeningRecords(head, request, stored, len(encode(head.view)), len(encode(schemas)), image_bytes)


def _new_stream(generation: GenerationRequest, opened: Opened, head: Head) -> NewStream:
    start = Start(
        head=head,
        deadline=opened.deadline,
        key_name=opened.key_name,
        resumable=generation.resumable,
        background=generation.background,
        has_turn=generation.turn is not None,
    )
    key = generation.idempotency_key
    users = user_digests([generation.user, *generation.other_users]) | generation.earlier_users
    is_temporary = not (generation.store or generation.resumable) and bool(generation.background or key)
    row = stream_row(start, encode(start), users, is_temporary=is_temporary, batch_id=opened.batch_id)
    return NewStream(row, generation.turn, key=key)
