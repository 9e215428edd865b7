"""The time that goes into records."""

import time

# A record has its writer's time or its broker's, and the time that is looked for comes from another clock.
CLOCK_SKEW_MS = 60_000
# From so many on, an engine's frames follow the clock, and not its steps.
BUSY_CHOICES = 16


def now_ms() -> float:
    """Milliseconds since 1970, to the microsecond."""
    return time.time_ns() // 1000 / 1000


def until_tick(interval_s: float) -> float:
    """Seconds until the wall clock's next multiple of the interval.

    Processes that write at the same ticks have their records fetched together, in one round trip.
    """
    return interval_s - time.time() % interval_s
