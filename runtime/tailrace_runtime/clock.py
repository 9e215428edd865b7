"""The time that goes into records."""

import time

# A record has its writer's time or its broker's, and the time that is looked for comes from another clock.
CLOCK_SKEW_MS = 60_000
# From so many on, an engine's frames follow the clock, and not its steps.
BUSY_CHOICES = 16
# The wall clock minus the monotonic one, when the cluster last agreed with the wall clock.
_trusted_offset_ns: int | None = None


def wall_ms() -> float:
    """Return what this machine's clock says, in milliseconds since 1970."""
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
    """Seconds until the wall clock's next multiple of the interval.

    Processes that write at the same ticks have their records fetched together, in one round trip.
    """
    return interval_s - time.time() % interval_s
