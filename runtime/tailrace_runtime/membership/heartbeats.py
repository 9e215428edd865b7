"""Sends this process's heartbeats, and fills a roster with everyone's."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from tailrace_runtime.clock import now_ms, trust_wall_clock, until_tick, wall_ms
from tailrace_runtime.encoding.records import BadRecord, decode, encode, validate
from tailrace_runtime.kafka.chunks import WholeRecord
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.dead_letters import send_to_dead_letters
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.producer import KafkaProducer
from tailrace_runtime.kafka.reader import Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.clock_check import ClockCheck
from tailrace_runtime.membership.roster import BEATS_PER_TIMEOUT, Roster
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.ids import new_member_id

log = logging.getLogger("tailrace")
# A new process reads at most this many old heartbeats, so a wrong clock cannot make it read an hour's worth.
MAX_CATCH_UP_BEATS = 5000
# All processes beat at the same ticks. The reader pauses this long, to get a tick's beats in one fetch.
GATHER_S = 1 / 16
# Beats are sent this long after a tick, between two ticks of the engines' frames, so they delay no token.
OFFSET_S = 1 / 64


class Presence:
    def __init__(self, service: Service, cluster: Cluster, role: str) -> None:
        self._service, self._cluster, self.role = service, cluster, role
        self.timeout_s = service.settings.heartbeat_timeout
        # With their own producer, beats never wait behind other records. Its timeout is short, or this
        # process would recover from a silent broker so much later than others that it seemed dead.
        self._producer = KafkaProducer(cluster.clients, max(self.timeout_s / 2, 2))
        self._writer = Writer(cluster, self._producer)
        self._reader = Reader(cluster, Topic.HEARTBEATS, 0)
        self._describe: Callable[[], dict[str, Any]] = dict
        self._state = "starting"
        self.roster = Roster(self.timeout_s, time.monotonic)
        self.clock = ClockCheck()
        self.listeners: list[Callable[[Heartbeat], None]] = []
        self.id = new_member_id(role, 0)
        self.lane = 0
        # The workers of one gateway share this name.
        self.group: str | None = None
        # Every heartbeat lists these features, even those sent before `start`.
        self.features: Callable[[], list[str]] = list
        service.spawn(self._writer.run())

    def heartbeat_problem(self) -> str | None:
        """Return why this process does not receive its own heartbeats or why its clock is wrong, or None."""
        if self.roster.is_connected or self.clock.problem:
            return self.clock.problem
        return self._cluster.problem(Topic.HEARTBEATS, 0) or "Kafka is not answering"

    @property
    def is_leader(self) -> bool:
        """Return whether this process has the lowest live id of its role, and so does the role's chores."""
        return min((beat.id for beat in self.roster.alive(self.role)), default=None) == self.id

    def rank(self) -> tuple[int, int]:
        """Return this process's index among the processes of its role that have streams, and their count."""
        ids = sorted({self.id, *(beat.id for beat in self.roster.alive(self.role) if beat.streams)})
        return ids.index(self.id), len(ids)

    async def wait_for_clock(self) -> None:
        """Return once the cluster has agreed with this process's clock. Until then it takes no work."""
        if self.clock.has_ever_agreed:
            return
        await self._catch_up()
        interval_s = self.timeout_s / BEATS_PER_TIMEOUT
        for beats in itertools.count():
            sent_ms = wall_ms()
            # A topic that keeps its writers' times refuses one that is far ahead.
            with contextlib.suppress(Refused):
                await self._writer.write(Topic.HEARTBEATS, 0, self._beat("waiting"))
            await self._read_to_end()
            # With no other clock to compare with, first wait two rounds for other processes' heartbeats.
            if (offsets := self._clock_offsets(sent_ms)) or beats > 1:
                self._vote(offsets)
            if self.clock.has_ever_agreed:
                return
            await asyncio.sleep(interval_s)

    async def claim_lane(self) -> int:
        """Claim the emptiest lane. If several processes start at once, the topic's order decides who wins."""
        await self.wait_for_clock()
        await self._catch_up()
        for tries_left in reversed(range(self._cluster.lanes)):
            self.lane = self.roster.emptiest_lane(self.role, self._cluster.lanes)
            self.id = new_member_id(self.role, self.lane)
            claim = await self._writer.write(Topic.HEARTBEATS, 0, self._beat("starting"))
            async for messages in self._reader.until(claim):
                self._receive([message for message in messages if message.offset < claim])
            self._reader.seek(claim)
            emptiest = self.roster.emptiest_lane(self.role, self._cluster.lanes, without=self.id)
            if emptiest == self.lane or not tries_left:
                break
            self._writer.send(Topic.HEARTBEATS, 0, self._beat("gone"))
        return self.lane

    async def start(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Start sending and receiving heartbeats. `describe` returns the role's fields for each heartbeat."""
        await self.wait_for_clock()
        self._describe, self._state = describe, "up"
        await self._catch_up()
        self._service.spawn(self._listen())
        self._service.spawn(self._keep_beating())

    def announce(self, state: str | None = None) -> None:
        """Send a heartbeat at once, with a new state if one is given."""
        self._state = state or self._state
        self._writer.send(Topic.HEARTBEATS, 0, self._beat(self._state))

    async def leave(self) -> None:
        """Announce a clean exit or a crash. Only a crash counts against the requests that were running."""
        self.announce("crashed" if self._service.failing else "gone")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writer.flush(), 1)

    def _beat(self, state: str) -> bytes:
        fields = {"lanes": [self.lane], "features": self.features(), "group": self.group, **self._describe()}
        return encode(Heartbeat(id=self.id, role=self.role, t=wall_ms(), state=state, **fields))

    async def _keep_beating(self) -> None:
        while self._state not in ("gone", "crashed"):
            sent_ms = wall_ms()
            self.announce()
            await self._writer.flush()
            if self.roster.is_connected:
                self._vote(self._clock_offsets(sent_ms))
            await asyncio.sleep(until_tick(self.timeout_s / BEATS_PER_TIMEOUT) + OFFSET_S)

    def _clock_offsets(self, sent_ms: float) -> list[float]:
        """Return how far ahead the other processes' clocks are, and the broker's if it stamps heartbeats."""
        offsets = self.roster.clock_offsets(wall_ms(), without=self.group or self.id)
        if (stamp := self._producer.broker_time_ms) is not None:
            # The broker stamped the last beat at some moment between `sent_ms` and now.
            offsets.append(stamp - min(max(stamp, sent_ms), wall_ms()))
        return offsets

    def _vote(self, offsets_ms: list[float]) -> None:
        had_problem = self.clock.problem is not None
        if self.clock.vote(offsets_ms):
            trust_wall_clock()
        if self.clock.problem and not had_problem:
            log.error("This process is not ready: %s", self.clock.problem)

    async def _catch_up(self) -> None:
        recent = await self._reader.offset_at(now_ms() - self.timeout_s * 1000 / 2)
        self._reader.seek(max(recent, self._reader.offset, self._reader.end - MAX_CATCH_UP_BEATS))
        await self._read_to_end()

    async def _read_to_end(self) -> None:
        async for messages in self._reader.until():
            self._receive(messages)

    async def _listen(self) -> None:
        follower = Follower(self._cluster, Topic.HEARTBEATS, 0)
        await follower.seek(self._reader.offset)
        async for messages in follower.fetched():
            self._receive(messages)
            await asyncio.sleep(GATHER_S)

    def _receive(self, messages: list[WholeRecord]) -> None:
        for message in messages:
            try:
                beat = validate(Heartbeat, decode(message.value))
            except BadRecord as error:
                send_to_dead_letters(self._writer, Topic.HEARTBEATS, 0, message, error)
                continue
            is_waiting = beat.state == "waiting"
            self.roster.record(beat, own=beat.id == self.id and not is_waiting)
            for listener in () if is_waiting else self.listeners:
                listener(beat)
