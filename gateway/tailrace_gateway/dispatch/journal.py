"""One lane of the `queue` topic: its entries, the streams that were started for them, and their progress.

A dispatcher that was replaced may not know it yet. So each begins by writing an `owner` record, and acts on
a claim or on progress only once it has read that record back with no other owner in between. Its successor
therefore reads everything that it acted on.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterable

from pydantic import BaseModel

from tailrace_gateway.dispatch.retries import first_of
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.queue import (
    CLAIMS,
    ENTRIES,
    OWNER_KEY,
    PROGRESS,
    Claim,
    Owner,
    Progress,
    QueueEntry,
)

log = logging.getLogger("tailrace.dispatcher")
# An owner's progress numbers start at its `owner` record's offset times this, above those of earlier owners.
NUMBERS_PER_OFFSET = 1 << 24
REFUSED_PAUSE_S = 10


class Journal:
    def __init__(self, cluster: Cluster, writer: Writer, lane: int) -> None:
        self._cluster, self._writer, self.lane = cluster, writer, lane
        self._owner = encode(Owner(token=secrets.token_hex(8)))
        self._follower = Follower(cluster, Topic.QUEUE, lane)
        self._is_open = False
        self._number = 0
        # The offsets of this owner's records, in order, each with a future that is set once it is read back.
        self._unread: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._read_to = 0
        self.entries: dict[str, QueueEntry] = {}
        # Claims by request name, then by stream id. A request's name begins with its source's and a slash.
        self.claims: dict[str, dict[str, Claim]] = {}
        self.progress: dict[str, Progress] = {}
        # This is called with an entry's id and previous value whenever one is added, changed or removed.
        self.on_entry: Callable[[str, QueueEntry | None], None] = lambda entry_id, before: None

    async def open(self) -> None:
        """Take the lane over, and read everything that was written before."""
        own = await self._write(OWNER_KEY, self._owner)
        reader = Reader(self._cluster, Topic.QUEUE, self.lane)
        async for records in reader.until(own):
            for record in records:
                if record.offset < own:
                    self._take(record)
        self._number = max([own * NUMBERS_PER_OFFSET, *(one.number for one in self.progress.values())])
        await self._follower.seek(own)
        self._is_open = True

    async def follow(self) -> None:
        """Follow the lane until it has another owner, or has lost records and must be opened again."""
        lost = asyncio.Event()
        self._follower.on_loss = lost.set
        await first_of(self._read_until_replaced(), lost.wait())
        if lost.is_set():
            await self._write_all_again()

    def claimed(self, source: str) -> dict[int, str]:
        """Return the names of a source's requests that have claims, by request number."""
        return {int(name.split("/")[1]): name for name in self.claims if name.startswith(f"{source}/")}

    def is_erased(self, entry_id: str) -> bool:
        return entry_id in self.entries and self.entries[entry_id].erased

    async def claim(self, request: str, stream_id: str, claim: Claim) -> None:
        self.claims.setdefault(request, {})[stream_id] = claim
        await self._confirm(f"{CLAIMS}{request}/{stream_id}", claim)

    def next_number(self) -> int:
        self._number += 1
        return self._number

    async def save(self, source: str, progress: Progress) -> None:
        progress.number = self.next_number()
        self.progress[source] = progress
        await self._confirm(f"{PROGRESS}{source}", progress)

    def drop_claims(self, requests: Iterable[str]) -> None:
        """Drop claims. Saved progress must count the requests as done, or their entry must be gone."""
        for request in requests:
            for stream_id in self.claims.pop(request, ()):
                self._send(f"{CLAIMS}{request}/{stream_id}", None)

    def close_entry(self, entry_id: str) -> None:
        """Remove the entry first, since without its claims and progress it would be run again."""
        self._send(f"{ENTRIES}{entry_id}", None)
        self.drop_claims_and_progress(entry_id)

    def drop_claims_and_progress(self, entry_id: str) -> None:
        self.drop_claims([entry_id])
        if self.progress.pop(entry_id, None):
            self._send(f"{PROGRESS}{entry_id}", None)

    async def _confirm(self, key: str, record: BaseModel) -> None:
        """Write a record and wait to read it back. A replaced dispatcher waits here until it is cancelled."""
        offset = await self._write(key, encode(record))
        if offset >= self._read_to:
            self._unread.append((offset, is_read := asyncio.get_running_loop().create_future()))
            await is_read

    async def _write(self, key: str, value: bytes) -> int:
        while True:
            try:
                return await self._writer.write(Topic.QUEUE, self.lane, value, key.encode())
            except Refused as refusal:
                log.error("%s", refusal)
                await asyncio.sleep(REFUSED_PAUSE_S)

    def _send(self, key: str, record: BaseModel | None) -> None:
        self._writer.send(Topic.QUEUE, self.lane, encode(record) if record else None, key.encode())

    async def _read_until_replaced(self) -> None:
        async with contextlib.aclosing(self._follower.fetched()) as fetched:
            async for records in fetched:
                for record in records:
                    if record.key == OWNER_KEY.encode() and record.value != self._owner:
                        return
                    self._take(record)
                    self._read_to = record.offset + 1
                while self._unread and self._unread[0][0] < self._read_to:
                    _, is_read = self._unread.popleft()
                    if not is_read.done():
                        is_read.set_result(None)

    async def _write_all_again(self) -> None:
        """Rewrite the journal from memory, which has the only copy after Kafka has lost records."""
        for source, progress in self.progress.items():
            self._send(f"{PROGRESS}{source}", progress)
        for request, claims in self.claims.items():
            for stream_id, claim in claims.items():
                self._send(f"{CLAIMS}{request}/{stream_id}", claim)
        for entry_id, entry in self.entries.items():
            self._send(f"{ENTRIES}{entry_id}", entry)
        await self._writer.flush(Topic.QUEUE)

    def _take(self, record: WholeRecord) -> None:
        key, value = record.key.decode(errors="replace"), record.value
        try:
            if key.startswith(ENTRIES):
                self._take_entry(key.removeprefix(ENTRIES), value)
            elif key.startswith(PROGRESS):
                self._take_progress(key.removeprefix(PROGRESS), value)
            elif key.startswith(CLAIMS):
                self._take_claim(key.removeprefix(CLAIMS), value)
            elif key != OWNER_KEY:
                raise BadRecord("unknown key")
        except BadRecord as error:
            send_to_dead_letters(self._writer, Topic.QUEUE, self.lane, record, error)

    def _take_entry(self, entry_id: str, value: bytes) -> None:
        before = self.entries.get(entry_id)
        if value:
            self.entries[entry_id] = validate(QueueEntry, decode(value))
        else:
            self.entries.pop(entry_id, None)
        self.on_entry(entry_id, before)

    def _take_progress(self, source: str, value: bytes) -> None:
        held = self.progress.get(source)
        if not value:
            if not self._is_open:
                self.progress.pop(source, None)
            return
        progress = validate(Progress, decode(value))
        if not self._is_open:
            self.progress[source] = held if held and held.number > progress.number else progress
        elif held and progress.number // NUMBERS_PER_OFFSET < held.number // NUMBERS_PER_OFFSET:
            # A replaced dispatcher wrote this record, and compaction would keep it in place of ours.
            self._send(f"{PROGRESS}{source}", held)

    def _take_claim(self, name: str, value: bytes) -> None:
        """Apply a claim while opening the lane. A later one is either known already or was never acted on."""
        if self._is_open:
            return
        request, _, stream_id = name.rpartition("/")
        claims = self.claims.setdefault(request, {})
        if value:
            claims[stream_id] = validate(Claim, decode(value))
        else:
            claims.pop(stream_id, None)
        if not claims:
            del self.claims[request]
