"""Plays recordings through a running pipeline, in the place of engine and gateway.

The files are read once, into a queue on disk, because a model's vocabulary must be published whole before
its first stream.
"""

import asyncio
import contextlib
import random
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tailrace.recordings.files import Found, RecordingFiles
from tailrace.recordings.format import Recording
from tailrace.recordings.player import Player, closing_entries, with_vocabularies
from tailrace.recordings.vocabularies import JoinedVocabularies
from tailrace_pipeline.text.vocabulary import MAX_TOKEN_ID
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, decode_frame, encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.events import EventCursor
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.scanning import in_time
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import BUSY_BYTES, Writer
from tailrace_runtime.models.cards import publish_card
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.ids import StreamAddress, new_stream_id, stream_address
from tailrace_schemas.records.model_card import ModelCard

MOST_PACED, MOST_UNPACED = 4096, 128
# Recordings in one folder may be months apart.
LONGEST_SILENCE_MS = 1000
_UNOWNED = {"engine": None, "gateway": None, "request": None, "detached": False, "keep": False}


def one_attempt(player: Player) -> Iterator[dict[str, Any]]:
    """The entries that counted, as if one engine had made them: a fence would send a real engine to work."""
    stream, t = player.stream, player.recording.opened.t
    for entry in player.entries():
        assert stream is not None
        t, kind, attempt = max(t, entry["t"]), entry["type"], stream.attempt
        if kind == "step":
            stream_id, _, index, *rest = entry["rows"][0]
            choice = stream.choices[index] if index < len(stream.choices) else None
            had = len(choice.tokens) if choice else 0
            player.apply(entry)
            if choice and len(choice.tokens) > had:
                yield {**entry, "rows": [[stream_id, 0, index, *rest]]}
            continue
        events = player.apply(entry)
        if kind == "fenced" and events:
            _, _, error = events[-1]
            yield {"type": "failed", "t": t, "id": stream.id, "error": error}
        elif kind != "fenced" and (
            events or (kind in ("cached", "measured") and entry.get("attempt") == attempt)
        ):
            yield {**entry, "attempt": 0, "engine": None}
    if stream:
        # The pipeline may be of a release that does not stop where this one did.
        yield from ({**entry, "attempt": 0} for entry in closing_entries(stream, t))


@dataclass
class _Heard:
    cursor: EventCursor = field(default_factory=EventCursor)
    events: list[Event] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LivePlayer:
    def __init__(self, cluster: Cluster, db: sqlite3.Connection, speed: float, wait_s: float) -> None:
        """At speed 0 nothing waits."""
        self._cluster, self._db, self._wait_s = cluster, db, wait_s
        self._stretch = 1 / speed if speed else 0.0
        self._room = asyncio.Semaphore(MOST_PACED if speed else MOST_UNPACED)
        self._writer = Writer(cluster)
        self._clean_lane = random.randrange(cluster.lanes)
        self._joined = JoinedVocabularies()
        self._heard: dict[str, _Heard] = {}
        db.execute(
            "CREATE TABLE queue (t REAL, span REAL, place INTEGER, source TEXT, line BLOB, entries BLOB)"
        )

    def load(self, streams: Iterable[Found], files: RecordingFiles) -> None:
        for (where, recording, _), vocabulary in with_vocabularies(streams, files):
            try:
                entries = list(one_attempt(Player(recording, vocabulary)))
            except BadRecord as error:
                files.report(where, error)
                continue
            t = recording.opened.t
            span = max((entry["t"] - t for entry in entries), default=0)
            line = encode(recording.model_dump(exclude={"request"}) | {"entries": []})
            row = (
                t,
                span,
                self._joined.add(recording),
                where.encode(errors="replace"),
                line,
                encode(entries),
            )
            self._db.execute("INSERT INTO queue VALUES (?, ?, ?, ?, ?, ?)", row)

    async def play(self, on_end: Callable[[str, Recording, list[Event]], None]) -> None:
        """`on_end` gets where a stream came from, its recording under the new id, and the new events."""
        clean = Follower(self._cluster, Topic.CLEAN, self._clean_lane)
        await in_time(self._cluster, clean.seek())
        try:
            async with asyncio.TaskGroup() as background:
                tasks = [background.create_task(job) for job in (self._writer.run(), self._listen(clean))]
                await self._play_all(on_end)
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def _play_all(self, on_end: Callable[[str, Recording, list[Event]], None]) -> None:
        hashes = [await self._publish(subset) for subset in self._joined.subsets]
        # `due` is by our clock, and `previous` and `busy_until` are by the recording's.
        due, previous, busy_until = now_ms(), None, 0.0

        async def play_one(where: bytes, recording: Recording, entries: bytes, model_hash: str) -> None:
            renamed = self._rename(recording, model_hash)
            on_end(where.decode(), renamed, await self._send(renamed, recording.opened.t, loads(entries)))
            self._room.release()

        async with asyncio.TaskGroup() as playing:
            for t, span, place, where, line, entries in self._db.execute("SELECT * FROM queue ORDER BY t"):
                if previous is not None:
                    due += (min(t, busy_until + LONGEST_SILENCE_MS) - previous) * self._stretch
                previous, busy_until = t, max(busy_until, t + span, t)
                await asyncio.sleep((due - now_ms()) / 1000)
                await self._room.acquire()
                playing.create_task(
                    play_one(where, Recording.model_validate(loads(line)), entries, hashes[place])
                )

    async def _publish(self, subset: dict[str, Any]) -> str:
        card = ModelCard(
            tokenizer_json="",
            eos_token_ids=subset["eos"],
            vocab_size=MAX_TOKEN_ID,
            max_model_len=0,
            vocabulary_subset=subset,
        )
        return await in_time(self._cluster, publish_card(self._writer, card))

    def _rename(self, recording: Recording, model_hash: str) -> Recording:
        old, now = recording.opened, now_ms()
        address = StreamAddress(int(now), _tokens_lane(old.id) % self._cluster.lanes, self._clean_lane)
        fresh = {"id": new_stream_id(old.id[:-32], address), "t": now, "model_hash": model_hash}
        opened = old.model_copy(update={**fresh, **_UNOWNED, "traceparent": None, "replayed": True})
        return recording.model_copy(update={"opened": opened})

    async def _send(self, recording: Recording, began: float, entries: list[dict[str, Any]]) -> list[Event]:
        opened, lane = recording.opened, _tokens_lane(recording.opened.id)
        heard = self._heard[opened.id] = _Heard()
        dues = [opened.t + max(entry["t"] - began, 0) * self._stretch for entry in entries]
        # Should this command be killed, the pipeline ends the stream by its deadline.
        opened.deadline = max(dues, default=opened.t) + 2 * self._wait_s * 1000
        self._writer.add_to_frame(Topic.TOKENS, lane, encode([opened.model_dump()]))
        for due, entry in zip(dues, entries, strict=True):
            if (early := due - now_ms()) > 0:
                await asyncio.sleep(early / 1000)
            if entry["type"] == "step":
                entry["rows"][0][0] = opened.id
            else:
                entry["id"] = opened.id
            self._writer.add_to_frame(Topic.TOKENS, lane, encode([{**entry, "t": now_ms()}]))
            if self._writer.backlog > BUSY_BYTES:
                await in_time(self._cluster, self._writer.flush())
        try:
            await asyncio.wait_for(heard.ended.wait(), self._wait_s)
        except TimeoutError:
            settings = self._cluster.settings
            raise UserError(
                f"No pipeline answered within {self._wait_s:g} s. Is one running on {settings.kafka}, "
                f"with the prefix {settings.prefix}?"
            ) from None
        return self._heard.pop(opened.id).events

    async def _listen(self, clean: Follower) -> None:
        async for messages in clean.fetched():
            for message in messages:
                with contextlib.suppress(BadRecord, LookupError, TypeError, ValueError):
                    for stream_id, number, choice, kind, payload in decode_frame(message.value, "events"):
                        if (heard := self._heard.get(stream_id)) and heard.cursor.takes(
                            number, kind, payload
                        ):
                            heard.events.append((choice, kind, payload))
                            if heard.cursor.last:
                                heard.ended.set()


def _tokens_lane(stream_id: str) -> int:
    address = stream_address(stream_id)
    assert address is not None
    return address.tokens_lane
