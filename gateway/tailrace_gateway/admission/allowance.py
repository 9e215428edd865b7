"""What one key may still use on this gateway."""

import math
import time
from collections import Counter

from pydantic import BaseModel, ConfigDict, Field

from tailrace_gateway.admission.pools import Pool, Share, is_fair
from tailrace_gateway.errors import ApiError
from tailrace_runtime.settings import GatewaySettings

USUAL_MAX_BODY_BYTES = 32 << 20
BODIES_IN_MEMORY = 32
# Beside its running requests, a key with a limit on those polls, resumes, counts tokens and so on.
SPARE_CONNECTIONS = 32
SPARE_BODIES = 4
# A request costs its prompt's tokens, or more if its records in Kafka are larger than those pay for.
FREE_RECORD_BYTES = 16 << 10
RECORD_BYTES_PER_TOKEN = 64


class KeyLimits(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_concurrent_requests: int | None = Field(default=None, ge=1)
    max_concurrent_choices: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)


class Pools:
    """Of one gateway."""

    def __init__(self, settings: GatewaySettings, has_several_keys: bool) -> None:
        self.has_several_keys = has_several_keys
        self.largest_body = max(settings.max_body_bytes, USUAL_MAX_BODY_BYTES)
        slots = settings.max_concurrent_requests
        memory = settings.max_held_bytes or BODIES_IN_MEMORY * self.largest_body
        self.connections = Pool("requests open", slots, has_several_keys)
        # Apart from the others, so that cancelling works on a full gateway.
        self.cancellations = Pool("cancellations open", slots, has_several_keys)
        self.streams = Pool("requests running", slots, has_several_keys)
        self.memory = Pool("bytes of requests and answers in memory", memory, has_several_keys)


class Allowance:
    def __init__(self, name: str | None, limits: KeyLimits, pools: Pools) -> None:
        self.name, self._limits = name, limits
        self.has_rivals = pools.has_several_keys
        running = limits.max_concurrent_requests
        connections = 2 * running + SPARE_CONNECTIONS if running else None
        self.streams = Share(pools.streams, running)
        self.connections = Share(pools.connections, connections)
        self.cancellations = Share(pools.cancellations, connections)
        self.memory = Share(pools.memory, (running + SPARE_BODIES) * pools.largest_body if running else None)
        # By model hash.
        self.choices: Counter[str] = Counter()
        # Of its records that wait to be written to Kafka.
        self.unsent_bytes = 0
        self._tokens, self._counted_at = float(limits.tokens_per_minute or 0), time.monotonic()

    def check_choices(self, model_hash: str, choices: int, free: int, capacity: int) -> None:
        """`free` and `capacity` are those of all the model's engines together."""
        limit = self._limits.max_concurrent_choices
        if limit and choices > limit:
            raise _too_many_choices(choices, f"this API key may run {limit} at once")
        if limit and self.choices.total() + choices > limit:
            raise ApiError(429, f"This API key may run {limit} choices at once.", code="rate_limit_exceeded")
        if not self.has_rivals:
            return
        if not is_fair(choices, capacity - choices):
            raise _too_many_choices(choices, f"the model's engines hold {capacity} for all API keys")
        if not is_fair(self.choices[model_hash] + choices, free - choices):
            message = "This API key has its share of the model's engines; try again shortly."
            raise ApiError(429, message, code="overloaded")

    def pay_for_request(self, prompt_tokens: int, record_bytes: int) -> None:
        """Any balance above zero admits it, so a long prompt or answer can leave a debt."""
        if not (per_minute := self._limits.tokens_per_minute):
            return
        cost = max(prompt_tokens, (record_bytes - FREE_RECORD_BYTES) // RECORD_BYTES_PER_TOKEN)
        if cost - prompt_tokens > per_minute:
            message = (
                f"Beside its prompt, this request holds so much that its {record_bytes} bytes count as "
                f"{cost} tokens. This API key has {per_minute} tokens per minute."
            )
            raise ApiError(413, message, code="request_too_large")
        if (balance := self.charge(0)) <= 0:
            message = f"This API key has used its {per_minute} tokens per minute."
            wait = max(math.ceil(-balance * 60 / per_minute), 1)
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=wait)
        self.charge(cost)

    def charge(self, tokens: int) -> float:
        """Returns the balance."""
        if per_minute := self._limits.tokens_per_minute:
            now = time.monotonic()
            refilled = self._tokens + (now - self._counted_at) * per_minute / 60
            self._tokens, self._counted_at = min(refilled, per_minute) - tokens, now
        return self._tokens


def _too_many_choices(choices: int, why: str) -> ApiError:
    message = f"The request has {choices} choices, and {why}. Lower `n`, or send fewer prompts at a time."
    return ApiError(400, message, param="n", code="invalid_value")
