"""Sends this process's heartbeats, and fills a roster with everyone's."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from tailrace_runtime.clock import now_ms, until_tick
from tailrace_runtime.codec import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import set_aside
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.roster import BEATS_PER_TIMEOUT, Roster
from tailrace_runtime.service import Service
from tailrace_schemas.heartbeats import Heartbeat
from tailrace_schemas.ids import new_member_id

# All beat at the same ticks. After the first beat of a tick, the others get this long to come in one fetch.
GATHER_S = 1 / 16
# From a tick, so that this work falls between two ticks of the engines' frames, and holds no token up.
OFFSET_S = 1 / 64


class Presence:
    def __init__(self, service: Service, cluster: Cluster, role: str) -> None:
        self._service, self._cluster, self.role = service, cluster, role
        self._timeout = service.settings.heartbeat_timeout
        # A producer of its own, so that beats never wait behind other records. It gives up on a silent
        # broker early, or this process would be back so much later than others that it would seem dead.
        self._writer = Writer(cluster, KafkaProducer(cluster.clients, max(self._timeout / 2, 2)))
        self._reader = Reader(cluster, Topic.HEARTBEATS, 0)
        self._describe: Callable[[], dict[str, Any]] = dict
        self._state = "starting"
        self.roster = Roster(self._timeout, time.monotonic)
        self.listeners: list[Callable[[Heartbeat], None]] = []
        self.id = new_member_id(role, 0)
        self.lane = 0
        # In every beat, from the first.
        self.features: Callable[[], list[str]] = list
        service.spawn(self._writer.run())

    def why_deaf(self) -> str | None:
        """Why its own beats do not come back."""
        if self.roster.hearing:
            return None
        return self._cluster.problem(Topic.HEARTBEATS, 0) or "Kafka is not answering"

    @property
    def is_first(self) -> bool:
        """Of the living in its role. That one does the chores that need doing only once."""
        return min((beat.id for beat in self.roster.alive(self.role)), default=None) == self.id

    def place(self) -> tuple[int, int]:
        """Its number among those of its role that have streams, and their count."""
        ids = sorted({self.id, *(beat.id for beat in self.roster.alive(self.role) if beat.streams)})
        return ids.index(self.id), len(ids)

    async def claim_lane(self) -> int:
        """Takes the emptiest lane. Where several start at once, the topic's order settles who gets it."""
        await self._catch_up()
        for tries_left in reversed(range(self._cluster.lanes)):
            self.lane = self.roster.emptiest_lane(self.role, self._cluster.lanes)
            self.id = new_member_id(self.role, self.lane)
            claim = await self._writer.write(Topic.HEARTBEATS, 0, self._beat("starting"))
            async for messages in self._reader.until(claim):
                self._hear([message for message in messages if message.offset < claim])
            self._reader.seek(claim)
            emptiest = self.roster.emptiest_lane(self.role, self._cluster.lanes, without=self.id)
            if emptiest == self.lane or not tries_left:
                break
            self._writer.send(Topic.HEARTBEATS, 0, self._beat("gone"))
        return self.lane

    async def start(self, describe: Callable[[], dict[str, Any]]) -> None:
        """`describe` gives the heartbeat's fields."""
        self._describe, self._state = describe, "up"
        await self._catch_up()
        self._service.spawn(self._listen())
        self._service.spawn(self._beat_on())

    def announce(self, state: str | None = None) -> None:
        """Beats now."""
        self._state = state or self._state
        self._writer.send(Topic.HEARTBEATS, 0, self._beat(self._state))

    async def leave(self) -> None:
        """A crash is told apart from a clean exit, since it counts against the requests that were running."""
        self.announce("crashed" if self._service.failing else "gone")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writer.flush(), 1)

    def _beat(self, state: str) -> bytes:
        fields = {"lanes": [self.lane], "features": self.features(), **self._describe()}
        return encode(Heartbeat(id=self.id, role=self.role, t=now_ms(), state=state, **fields))

    async def _beat_on(self) -> None:
        while self._state not in ("gone", "crashed"):
            self.announce()
            await self._writer.flush()
            await asyncio.sleep(until_tick(self._timeout / BEATS_PER_TIMEOUT) + OFFSET_S)

    async def _catch_up(self) -> None:
        recent = await self._reader.offset_at(now_ms() - self._timeout * 1000 / 2)
        self._reader.seek(max(recent, self._reader.offset))
        async for messages in self._reader.until():
            self._hear(messages)

    async def _listen(self) -> None:
        follower = Follower(self._cluster, Topic.HEARTBEATS, 0)
        await follower.seek(self._reader.offset)
        async for messages in follower.fetched():
            self._hear(messages)
            await asyncio.sleep(GATHER_S)

    def _hear(self, messages: list[WholeRecord]) -> None:
        for message in messages:
            try:
                beat = validate(Heartbeat, decode(message.value))
            except BadRecord as error:
                set_aside(self._writer, Topic.HEARTBEATS, 0, message, error)
                continue
            self.roster.hear(beat, own=beat.id == self.id)
            for listener in self.listeners:
                listener(beat)
