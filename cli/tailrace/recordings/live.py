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

from tailrace.recordings.files import LoadedRecording, RecordingFiles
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
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import BUSY_BYTES, Writer
from tailrace_runtime.models.cards import publish_card
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.ids import StreamAddress, new_stream_id, stream_address
from tailrace_schemas.records.model_card import ModelCard

MAX_PACED_STREAMS, MAX_UNPACED_STREAMS = 4096, 128
# Recordings in one folder may be months apart.
LONGEST_SILENCE_MS = 1000
_UNOWNED = {"engine": None, "gateway": None, "request": None, "detached": False, "keep": False}


def one_attempt(player: Player) -> Iterator[dict[str, Any]]:
    """Yield the entries that took effect, all as attempt 0, since a fence would start a real engine."""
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
            events
            or kind == "verdict"
            or (kind in ("accepted", "cached", "measured") and entry.get("attempt") == attempt)
        ):
            yield {**entry, "attempt": 0, "engine": None}
    if stream:
        # The pipeline may be of a release that does not stop where this one did.
        yield from ({**entry, "attempt": 0} for entry in closing_entries(stream, t))


@dataclass
class _Received:
    cursor: EventCursor = field(default_factory=EventCursor)
    events: list[Event] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LivePlayer:
    def __init__(self, cluster: Cluster, db: sqlite3.Connection, speed: float, wait_s: float) -> None:
        """Create a player. At speed 0, entries are sent without delay."""
        self._cluster, self._db, self._wait_s = cluster, db, wait_s
        self._time_scale = 1 / speed if speed else 0.0
        self._limiter = asyncio.Semaphore(MAX_PACED_STREAMS if speed else MAX_UNPACED_STREAMS)
        self._writer = Writer(cluster)
        self._clean_lane = random.randrange(cluster.lanes)
        self._joined = JoinedVocabularies()
        self._guards: dict[str, GuardRules] = {}
        self._received: dict[str, _Received] = {}
        db.execute("CREATE TABLE queue (id, t, span, subset, source, line, entries)")
        db.execute("CREATE INDEX by_id ON queue (id)")

    def load(self, streams: Iterable[LoadedRecording], files: RecordingFiles, *, asks: bool) -> list[str]:
        """Queue the streams for `play`, and return their ids."""
        for (where, recording, _), vocabulary in with_vocabularies(streams, files):
            try:
                entries = list(one_attempt(Player(recording, vocabulary, asks=asks)))
            except BadRecord as error:
                files.report(where, error)
                continue
            if recording.guards and (guarding := recording.opened.guarding):
                guarding.rules_hash = recording.guards.content_hash()
                self._guards[guarding.rules_hash] = recording.guards
            t = recording.opened.t
            span = max((entry["t"] - t for entry in entries), default=0)
            line = encode(recording.model_dump(exclude={"request"}) | {"entries": []})
            subset, source = self._joined.add(recording), where.encode(errors="replace")
            row = (recording.opened.id, t, span, subset, source, line, encode(entries))
            self._db.execute("INSERT INTO queue VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return [stream_id for (stream_id,) in self._db.execute("SELECT id FROM queue")]

    def leave_out(self, ids: set[str]) -> None:
        self._db.executemany("DELETE FROM queue WHERE id = ?", zip(ids))

    async def play(self, on_end: Callable[[str, Recording, list[Event]], None]) -> None:
        """Play all streams. `on_end` gets each stream's source, its renamed recording, and its new events."""
        clean = Follower(self._cluster, Topic.CLEAN, self._clean_lane)
        await with_kafka_timeout(self._cluster, clean.seek())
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
        for rules in self._guards.values():
            await with_kafka_timeout(self._cluster, publish_card(self._writer, rules))
        # `due` uses this machine's clock, and `previous` and `busy_until` use the recording's.
        due, previous, busy_until = now_ms(), None, 0.0

        async def play_one(where: bytes, recording: Recording, entries: bytes, model_hash: str) -> None:
            renamed = self._rename(recording, model_hash)
            on_end(where.decode(), renamed, await self._send(renamed, recording.opened.t, loads(entries)))
            self._limiter.release()

        async with asyncio.TaskGroup() as playing:
            for _, t, span, index, where, line, entries in self._db.execute("SELECT * FROM queue ORDER BY t"):
                if previous is not None:
                    due += (min(t, busy_until + LONGEST_SILENCE_MS) - previous) * self._time_scale
                previous, busy_until = t, max(busy_until, t + span, t)
                await asyncio.sleep((due - now_ms()) / 1000)
                await self._limiter.acquire()
                playing.create_task(
                    play_one(where, Recording.model_validate(loads(line)), entries, hashes[index])
                )

    async def _publish(self, subset: dict[str, Any]) -> str:
        card = ModelCard(
            tokenizer_json="",
            eos_token_ids=subset["eos"],
            vocab_size=MAX_TOKEN_ID,
            max_model_len=0,
            vocabulary_subset=subset,
        )
        return await with_kafka_timeout(self._cluster, publish_card(self._writer, card))

    def _rename(self, recording: Recording, model_hash: str) -> Recording:
        old, now = recording.opened, now_ms()
        address = StreamAddress(int(now), _tokens_lane(old.id) % self._cluster.lanes, self._clean_lane)
        fresh = {"id": new_stream_id(old.id[:-32], address), "t": now, "model_hash": model_hash}
        opened = old.model_copy(update={**fresh, **_UNOWNED, "traceparent": None, "replayed": True})
        return recording.model_copy(update={"opened": opened})

    async def _send(self, recording: Recording, began: float, entries: list[dict[str, Any]]) -> list[Event]:
        opened, lane = recording.opened, _tokens_lane(recording.opened.id)
        received = self._received[opened.id] = _Received()
        dues = [opened.t + max(entry["t"] - began, 0) * self._time_scale for entry in entries]
        # If this command is killed, the pipeline ends the stream at its deadline.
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
                await with_kafka_timeout(self._cluster, self._writer.flush())
        try:
            await asyncio.wait_for(received.ended.wait(), self._wait_s)
        except TimeoutError:
            settings = self._cluster.settings
            raise UserError(
                f"No pipeline answered within {self._wait_s:g} s. Is one running on {settings.kafka}, "
                f"with the prefix {settings.prefix}?"
            ) from None
        return self._received.pop(opened.id).events

    async def _listen(self, clean: Follower) -> None:
        async for messages in clean.fetched():
            for message in messages:
                with contextlib.suppress(BadRecord, LookupError, TypeError, ValueError):
                    for stream_id, number, choice, kind, payload in decode_frame(message.value, "events"):
                        received = self._received.get(stream_id)
                        if received and received.cursor.takes(number, kind, payload):
                            received.events.append((choice, kind, payload))
                            if received.cursor.last:
                                received.ended.set()


def _tokens_lane(stream_id: str) -> int:
    address = stream_address(stream_id)
    assert address is not None
    return address.tokens_lane
