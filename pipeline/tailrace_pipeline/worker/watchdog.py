"""Makes the decisions that need a clock. Each is written to the lane, and takes effect when read back."""

from collections import Counter

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.core.stream import Stream
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.service.settings import PipelineSettings
from tailrace_schemas.records.tokens import (
    GATEWAY_LOST,
    Cancelled,
    Delivered,
    Failed,
    Failure,
    Fenced,
    StreamEntry,
)

# How long to wait for a decision to come back before making it again.
REPEAT_MS = 5000
# An engine is asked about a stream that has not changed for this long.
PROBE_INTERVAL_MS = 10_000
# A living gateway has ended every answer this long after its deadline, unless Kafka has lost its entry.
DELIVERY_TIMEOUT_MS = 60_000
# A stream's first isolation lasts for this many tokens. Each passed isolation makes the next one longer.
ISOLATED_TOKENS = 4
ISOLATION_GROWTH = 16


class StreamWatchdog:
    def __init__(self, settings: PipelineSettings, roster: Roster) -> None:
        self._settings, self._roster = settings, roster
        self._decided_at: dict[tuple[str, int], float] = {}
        self._orphaned_at: dict[str, float] = {}
        self._probed_at = 0.0
        self._progress: dict[str, tuple[int, int, int]] = {}

    def decide(self, lane: LaneState, now: float) -> list[StreamEntry]:
        self._decided_at = {key: t for key, t in self._decided_at.items() if now - t < REPEAT_MS}
        self._orphaned_before, self._orphaned_at = self._orphaned_at, {}
        self._moved: Counter[str] = Counter()
        self._dead: dict[str, bool] = {}
        decisions: list[StreamEntry] = []
        for stream in lane.streams.values():
            if (stream.id, stream.attempt) not in self._decided_at and (decision := self._check(stream, now)):
                self._decided_at[stream.id, stream.attempt] = now
                decisions.append(decision)
        for stream_id, waiting in lane.records.undelivered.items():
            is_overdue = self._is_dead(waiting.gateway) or now > waiting.deadline + DELIVERY_TIMEOUT_MS
            if is_overdue and (stream_id, -1) not in self._decided_at:
                self._decided_at[stream_id, -1] = now
                decisions.append(Delivered(t=now, id=stream_id, is_presumed=True))
        return decisions

    def quiet_streams(self, lane: LaneState, now: float) -> list[Stream]:
        """Return the streams to probe. Nothing else shows that Kafka lost a record that nobody had read."""
        if abs(now - self._probed_at) < PROBE_INTERVAL_MS:
            return []
        before, self._probed_at = self._progress, now
        self._progress = {
            stream.id: (stream.attempt, stream.sequence, sum(len(choice.tokens) for choice in stream.choices))
            for stream in lane.streams.values()
        }
        return [
            stream
            for stream in lane.streams.values()
            if before.get(stream.id) == self._progress[stream.id]
            and not (stream.broken or stream.parked)
            and stream.needs_engine
        ]

    def _is_dead(self, member_id: str | None) -> bool:
        if member_id is None:
            return False
        if member_id not in self._dead:
            self._dead[member_id] = self._roster.is_dead(member_id)
        return self._dead[member_id]

    def _check(self, stream: Stream, now: float) -> StreamEntry | None:
        opened = stream.opened
        if now >= _deadline(stream):
            message = "The request did not finish before its deadline."
            return _failed(stream, now, 504, "deadline_exceeded", message)
        if not opened.detached and self._is_dead(opened.gateway):
            return Cancelled(t=now, id=stream.id, reason=GATEWAY_LOST)
        if (
            (stream.broken or self._is_dead(stream.engine))
            and self._roster.is_connected
            and stream.needs_engine
        ):
            return self._move(stream, now)
        return None

    def _move(self, stream: Stream, now: float) -> StreamEntry | None:
        left = stream.engine is not None and self._roster.has_left(stream.engine)
        deaths, max_attempts = stream.deaths + (not left), self._settings.max_attempts
        # An engine's death may be any of its streams' fault, so the last attempt runs in isolation.
        is_to_blame = stream.isolation == "began" or stream.broken or max_attempts == 1
        if not left and deaths >= max_attempts and is_to_blame:
            message = f"The request was given up after {deaths} engines were lost while running it."
            return _failed(stream, now, 500, "too_many_attempts", message)
        # Engines that die together are found dead one by one, and each would cost the stream an attempt.
        opened, version = stream.opened, stream.needed_version
        serving = self._roster.engines(opened.model, opened.model_hash, opened.needs, version)
        if engines := [beat for beat in serving if self._roster.is_timely(beat.id)]:
            engines = [beat for beat in engines if self._roster.has_outlived(beat.id, stream.engine)]
            if not engines:
                return None
            # If a prefill engine is lost, the decode engine that the gateway chose reads the prompt itself.
            engines = [beat for beat in engines if beat.id == opened.decode_engine] or engines
            engine = min(engines, key=lambda beat: beat.streams + self._moved[beat.id]).id
            self._moved[engine] += len(stream.choices)
            is_last_attempt = deaths > 0 and deaths + 1 >= max_attempts
            return Fenced(
                t=now,
                id=stream.id,
                attempt=stream.attempt,
                engine=engine,
                reason="left" if left else "gap" if stream.broken else "died",
                isolated_tokens=_isolated_tokens(stream) if is_last_attempt else 0,
            )
        # A queued stream waits, unless only incompatible engines serve its model: they have replaced its own.
        if opened.queued and (serving or not self._roster.engines(opened.model)):
            return None
        since = self._orphaned_at[stream.id] = self._orphaned_before.get(stream.id, now)
        if now - since >= self._settings.engine_wait * 1000:
            other = f"other of the version {version!r}" if version else "other"
            message = f"The engine was lost, and no {other} came within {self._settings.engine_wait:g} s."
            return _failed(stream, now, 503, "no_engine", message)
        return None


def _isolated_tokens(stream: Stream) -> int:
    return ISOLATED_TOKENS * int(ISOLATION_GROWTH ** min(stream.isolations_passed, 5))


def _deadline(stream: Stream) -> float:
    opened = stream.opened
    if opened.timeout_s is None or stream.accepted_t is None:
        return opened.deadline
    return min(opened.deadline, stream.accepted_t + opened.timeout_s * 1000)


def _failed(stream: Stream, now: float, status: int, code: str, message: str) -> Failed:
    """Build a failure that names the attempt, so that a lagging worker cannot end a stream that has moved."""
    error = Failure(status=status, code=code, message=message)
    return Failed(t=now, id=stream.id, attempt=stream.attempt, error=error)
