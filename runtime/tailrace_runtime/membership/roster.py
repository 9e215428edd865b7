"""Tracks which processes are alive, from their heartbeats. The caller supplies the clock."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tailrace_schemas.records.heartbeats import Heartbeat

BEATS_PER_TIMEOUT = 5
_CLEAN_READERS = ("gateway", "dispatcher")


@dataclass(slots=True)
class _Member:
    beat: Heartbeat | None
    received_at: float


class Roster:
    """Counts silence only while this process gets its own beats back, so a broker outage kills nobody."""

    def __init__(self, timeout: float, clock: Callable[[], float]) -> None:
        self._timeout, self._clock = timeout, clock
        self._members: dict[str, _Member] = {}
        self._own_beat_at = self._counting_from = float("-inf")
        # This becomes True once the roster has listened long enough to have a beat from every live process.
        self.is_complete = False

    @property
    def is_connected(self) -> bool:
        return self._clock() - self._own_beat_at < self._timeout / 2

    def record(self, beat: Heartbeat, *, own: bool = False) -> None:
        now = self._clock()
        self._members[beat.id] = _Member(beat, now)
        if own:
            if not self.is_connected:
                # After an outage others may take longer to find the new leader than we did.
                first = self._own_beat_at == float("-inf")
                self._counting_from = now if first else now + self._timeout
            self._own_beat_at = now
            self.is_complete |= now - self._counting_from > self._timeout
            forgotten = [name for name in self._members if self._silence(name) > 100 * self._timeout]
            for name in forgotten:
                del self._members[name]

    def has_left(self, member_id: str) -> bool:
        member = self._members.get(member_id)
        return bool(member and member.beat and member.beat.state == "gone")

    def is_dead(self, member_id: str) -> bool:
        """Return whether a member is dead. An unknown member gets a whole timeout from the first query."""
        if member_id not in self._members:
            self._members[member_id] = _Member(None, self._clock())
        member = self._members[member_id]
        if member.beat and member.beat.state in ("gone", "crashed"):
            return True
        if self._silence(member_id) > self._timeout:
            # Drop the beat, or the next outage would make the member seem alive again.
            member.beat = None
            return True
        return False

    def alive(self, role: str) -> list[Heartbeat]:
        """Return the latest heartbeat of each live member of a role."""
        beats = [member.beat for member in self._members.values() if member.beat and member.beat.role == role]
        return [beat for beat in beats if beat.state != "waiting" and not self.is_dead(beat.id)]

    def clock_offsets(self, wall_ms: float, without: str) -> list[float]:
        """Return how far ahead of `wall_ms` each living process's clock is. A group counts once."""
        now = self._clock()
        offsets = {
            beat.group or beat.id: beat.t + (now - member.received_at) * 1000 - wall_ms
            for member in self._members.values()
            if (beat := member.beat)
            and (beat.group or beat.id) != without
            and beat.state not in ("gone", "crashed")
            if now - member.received_at < self._timeout
        }
        return list(offsets.values())

    def engines(
        self,
        name: str,
        model_hash: str | None = None,
        needs: Collection[str] = (),
        version: str | None = None,
    ) -> list[Heartbeat]:
        """Return the engines that take whole streams. Omit late and stuck engines if there are others."""
        serving = self._serving(name, model_hash, needs, version)
        engines = [beat for beat in serving if beat.engine_role != "prefill"]
        return list(filter(self._is_sound, engines)) or engines

    def prefill_engines(
        self, name: str, model_hash: str, needs: Collection[str], version: str | None
    ) -> list[Heartbeat]:
        """Return the engines that only read prompts. A stream can do without, so none is late or stuck."""
        serving = self._serving(name, model_hash, needs, version)
        return [beat for beat in serving if beat.engine_role == "prefill" and self._is_sound(beat)]

    def _serving(
        self, name: str, model_hash: str | None, needs: Collection[str], version: str | None
    ) -> list[Heartbeat]:
        """An engine ignores the fields of a job that it does not know, so it must list all of `needs`."""
        return [
            beat
            for beat in self.alive("engine")
            if beat.state == "up" and name in beat.names and model_hash in (None, beat.model_hash)
            if all(feature in beat.features for feature in needs) and version in (None, beat.version_of(name))
        ]

    def _is_sound(self, beat: Heartbeat) -> bool:
        return self.is_timely(beat.id) and not beat.stuck

    def is_timely(self, member_id: str) -> bool:
        return self._silence(member_id) < self._timeout / 2

    def has_outlived(self, member_id: str, crashed_id: str | None) -> bool:
        """Return False if `crashed_id` was reported crashed and no beat of `member_id` has arrived since."""
        crashed = self._members.get(crashed_id or "")
        if not (crashed and crashed.beat and crashed.beat.state == "crashed"):
            return True
        return self._members[member_id].received_at > crashed.received_at

    def emptiest_lane(self, role: str, lanes: int, *, without: str = "") -> int:
        """Return the lowest of the least used lanes, since Kafka assigns lanes to workers round-robin."""
        roles = _CLEAN_READERS if role in _CLEAN_READERS else (role,)
        peers = [beat for one in roles for beat in self.alive(one)]
        used = Counter(lane for beat in peers if beat.id != without for lane in beat.lanes)
        return min(range(lanes), key=used.__getitem__)

    def _silence(self, member_id: str) -> float:
        if not self.is_connected:
            return 0
        return self._clock() - max(self._members[member_id].received_at, self._counting_from)
