"""What one key may still use on this gateway."""

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.buckets import Bucket
from tailrace_gateway.limits.pools import Pool, Share, is_fair
from tailrace_gateway.limits.worker_group import ALONE, WorkerGroup
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.teams import TeamSettings

USUAL_MAX_BODY_BYTES = 32 << 20
BODIES_IN_MEMORY = 32
# A key with a limit on running requests gets this much extra for polling, resuming, counting tokens, etc.
SPARE_CONNECTIONS = 32
SPARE_BODIES = 4
# A request costs its prompt's tokens, or more if its Kafka records are large for that many tokens.
FREE_RECORD_BYTES = 16 << 10
RECORD_BYTES_PER_TOKEN = 64
# An image's tokens are charged once an engine has counted them, so its bytes count this many times less.
IMAGE_DISCOUNT = 64


@dataclass(frozen=True)
class AllBut:
    """Contains every name but these."""

    names: list[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


class Pools:
    """The resources of one gateway that all its API keys share."""

    def __init__(self, settings: StreamSettings, worker_group: WorkerGroup = ALONE) -> None:
        self.worker_group = worker_group
        self.largest_body = max(settings.max_body_bytes, USUAL_MAX_BODY_BYTES)
        slots = settings.max_concurrent_requests
        max_bytes = settings.max_held_bytes or BODIES_IN_MEMORY * self.largest_body
        connections, cancellations, streams, memory = worker_group.live_counters("pools", 4)
        self.connections = Pool("requests open", slots, counter=connections)
        # Cancellations have their own pool, so that cancelling works on a full gateway.
        self.cancellations = Pool("cancellations open", slots, counter=cancellations)
        self.streams = Pool("requests running", slots, counter=streams)
        self.memory = Pool("bytes of requests and answers in memory", max_bytes, counter=memory)

    def set_has_several_keys(self, has_several_keys: bool) -> None:
        for pool in (self.connections, self.cancellations, self.streams, self.memory):
            pool.has_several_keys = has_several_keys


class Allowance:
    def __init__(self, name: str | None, limits: TeamSettings, pools: Pools) -> None:
        self.name, self._pools = name, pools
        owner = f"key {name!r}"
        counters = pools.worker_group.live_counters(owner, 5)
        connections, cancellations, streams, memory, self._all_choices = counters
        self.connections = Share(pools.connections, counter=connections)
        self.cancellations = Share(pools.cancellations, counter=cancellations)
        self.streams, self.memory = Share(pools.streams, counter=streams), Share(pools.memory, counter=memory)
        self.requests, self.tokens = map(Bucket, pools.worker_group.lasting_counters(owner, 2))
        # The choices that run through this process, by model hash.
        self.choices: Counter[str] = Counter()
        # The choices that run through other gateways, if limits are shared.
        self.choices_elsewhere = 0
        # The size of this key's records that are waiting to be written to Kafka.
        self.unsent_bytes = 0
        self.set_limits(limits)

    @property
    def has_several_keys(self) -> bool:
        return self._pools.streams.has_several_keys

    @property
    def allowed_models(self) -> Container[str] | None:
        """Return None if all are."""
        models, denied = self.limits.models, self.limits.denied_models
        if models is None:
            return AllBut(denied) if denied else None
        return [model for model in models if model not in denied]

    def set_limits(self, limits: TeamSettings) -> None:
        """Change the limits, and keep the counts of what the key holds and has used."""
        self.limits, running = limits, limits.max_concurrent_requests
        self.streams.limit = running
        connections = 2 * running + SPARE_CONNECTIONS if running else None
        self.connections.limit = self.cancellations.limit = connections
        self.memory.limit = (running + SPARE_BODIES) * self._pools.largest_body if running else None
        self.requests.set_limit(limits.requests_per_minute)
        self.tokens.set_limit(limits.tokens_per_minute)

    def count_choices(self, model_hash: str, choices: int) -> None:
        """Add to the running choices. `choices` is negative when they end."""
        self.choices[model_hash] += choices
        self._all_choices.add(choices)

    def check_width(self, choices: int, capacity: int) -> None:
        """Refuse a request that could never fit. `capacity` is the total of all the model's engines."""
        limit = self.limits.max_concurrent_choices
        if limit and choices > limit:
            raise _too_many_choices(choices, f"this API key may run {limit} at once")
        if self.has_several_keys and not is_fair(choices, capacity - choices):
            raise _too_many_choices(choices, f"the model's engines hold {capacity} for all API keys")

    def check_choices(self, model_hash: str, choices: int, free: int) -> None:
        """Refuse choices that do not fit now. `free` is the free capacity of all the model's engines."""
        limit = self.limits.max_concurrent_choices
        if limit and self._all_choices.total + self.choices_elsewhere + choices > limit:
            raise ApiError(429, f"This API key may run {limit} choices at once.", code="rate_limit_exceeded")
        if not self.has_several_keys:
            return
        if not is_fair(self.choices[model_hash] + self._all_choices.others + choices, free - choices):
            message = "This API key has its share of the model's engines; try again shortly."
            raise ApiError(429, message, code="overloaded")

    def pay_for_request(self, prompt_tokens: int, record_bytes: int, image_bytes: int = 0) -> None:
        """Charge for a request. Any positive token balance admits it, so the key can go into debt."""
        counted_bytes = record_bytes - image_bytes + image_bytes // IMAGE_DISCOUNT
        cost = max(prompt_tokens, (counted_bytes - FREE_RECORD_BYTES) // RECORD_BYTES_PER_TOKEN)
        if (per_minute := self.tokens.per_minute) and cost - prompt_tokens > per_minute:
            message = (
                f"Beside its prompt, this request holds so much that its {record_bytes} bytes count as "
                f"{cost} tokens. This API key has {per_minute} tokens per minute."
            )
            raise ApiError(413, message, code="request_too_large")
        for unit, bucket in (("tokens", self.tokens), ("requests", self.requests)):
            if wait_s := bucket.seconds_until(1):
                message = f"This API key has used its {bucket.per_minute} {unit} per minute."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=math.ceil(wait_s))
        self.requests.spend(1)
        self.tokens.spend(cost)


def _too_many_choices(choices: int, why: str) -> ApiError:
    message = f"The request has {choices} choices, and {why}. Lower `n`, or send fewer prompts at a time."
    return ApiError(400, message, param="n", code="invalid_value")
