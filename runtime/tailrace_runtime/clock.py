"""The time that goes into records."""

import time


def now_ms() -> float:
    """Milliseconds since 1970, to the microsecond."""
    return time.time_ns() // 1000 / 1000
