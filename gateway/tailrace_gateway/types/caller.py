"""Who asks, over any transport."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tailrace_runtime.clock import now_ms


@dataclass(frozen=True, slots=True)
class Caller:
    # None on a gateway without keys.
    key_name: str | None = None
    arrived_ms: float = field(default_factory=now_ms)
    # The caller's own name for the request, and its W3C trace context. Both go into the metrics and logs.
    request_id: str | None = None
    traceparent: str | None = None
    # Counts bytes against the key until the request ends. Raises `ApiError` if they are too many.
    hold_memory: Callable[[int], None] = lambda size: None
    # None for all. To this caller, the others do not exist.
    allowed_models: list[str] | None = None
