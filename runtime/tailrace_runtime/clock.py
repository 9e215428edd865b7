"""The clock for the timestamps in records."""

import time

# Searches by time allow this margin, since a record's timestamp comes from another machine's clock.
CLOCK_SKEW_MS = 60_000
# An engine with at least this many choices sends frames at clock ticks, not after every step.
BUSY_CHOICES = 16
# The wall clock minus the monotonic one, when the cluster last agreed with the wall clock.
_trusted_offset_ns: int | None = None


def wall_ms() -> float:
    """Return this machine's wall clock, in milliseconds since 1970."""
    return time.time_ns() // 1000 / 1000


def now_ms() -> float:
    """Return the milliseconds since 1970, to the microsecond.

    A service follows a jump of its wall clock only once the cluster has agreed with it. So a clock that is
    suddenly wrong expires no deadline, file or batch.
    """
    if _trusted_offset_ns is None:
        return wall_ms()
    return (time.monotonic_ns() + _trusted_offset_ns) // 1000 / 1000


def now_s() -> int:
    """Return `now_ms` in whole seconds."""
    return int(now_ms() // 1000)


def trust_wall_clock() -> None:
    global _trusted_offset_ns
    _trusted_offset_ns = time.time_ns() - time.monotonic_ns()


def until_tick(interval_s: float) -> float:
    """Return the seconds until the wall clock's next multiple of the interval.

    Processes that write at the same ticks have their records fetched together, in one round trip.
    """
    return interval_s - time.time() % interval_s
