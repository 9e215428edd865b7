"""Reports a key's per-minute limits in OpenAI's and Anthropic's headers."""

import math
import time

from tailrace_gateway.limits.allowance import Allowance


def rate_limit_headers(allowance: Allowance) -> dict[str, str]:
    """Build the headers. The reset time is when the bucket will hold a full minute's allowance again."""
    headers: dict[str, str] = {}
    for unit, bucket in (("requests", allowance.requests), ("tokens", allowance.tokens)):
        if not (limit := bucket.per_minute):
            continue
        left, reset_s = str(max(int(bucket.balance), 0)), bucket.seconds_until(limit)
        reset_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(time.time() + reset_s)))
        headers |= {
            f"x-ratelimit-limit-{unit}": str(limit),
            f"x-ratelimit-remaining-{unit}": left,
            f"x-ratelimit-reset-{unit}": f"{reset_s:.3f}s",
            f"anthropic-ratelimit-{unit}-limit": str(limit),
            f"anthropic-ratelimit-{unit}-remaining": left,
            f"anthropic-ratelimit-{unit}-reset": reset_at,
        }
    return headers
