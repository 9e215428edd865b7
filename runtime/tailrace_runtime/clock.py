"""The time that goes into records."""

import time

# A record has its writer's time or its broker's, and the time that is looked for comes from another clock.
CLOCK_SKEW_MS = 60_000


def now_ms() -> float:
    """Milliseconds since 1970, to the microsecond."""
    return time.time_ns() // 1000 / 1000
