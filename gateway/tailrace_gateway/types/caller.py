"""The sender of a request, independent of the transport."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tailrace_runtime.clock import now_ms


class IdempotencyKey(NamedTuple):
    """An `Idempotency-Key` that no earlier request holds."""

    id: str
    # This returns the request's digest, once its whole body has been read.
    request: Callable[[], str]
    # The key is taken from this answer, which has expired, or has failed before it began.
    replaces: str | None = None


@dataclass(frozen=True, slots=True)
class Caller:
    # This is None on a gateway without API keys.
    key_name: str | None = None
    arrived_ms: float = field(default_factory=now_ms)
    # The caller's own id for the request, and its W3C trace context. Both go into the metrics and logs.
    request_id: str | None = None
    traceparent: str | None = None
    # This counts bytes against the key until the request ends, and raises `ApiError` over the limit.
    hold_memory: Callable[[int], None] = lambda size: None
    # None allows all models. To this caller, a model that is not listed does not exist.
    allowed_models: Container[str] | None = None
    # A key from the database has an id, and a token from an issuer names its user.
    key_id: str | None = None
    user: str | None = None
    is_operator: bool = False
    # What the guards have found in the request: matches by rule, and the result for its `moderation` field.
    input_hits: Mapping[str, int] = field(default_factory=dict)
    input_moderation: dict[str, Any] | None = None
    idempotency_key: IdempotencyKey | None = None

    def cache_owner(self, salt: str | None) -> str | None:
        """Return the tokenizer cache's namespace. A salt splits it, as in an engine, so no timing leaks."""
        return repr((self.key_name, salt)) if salt else self.key_name
