"""The error that a stream's client was told.

Mostly that is the stream's last event. But a gateway may end an answer by itself, as when no pipeline reads
the lane in time, while the engine goes on to a good end. Its entry then lies behind that end, and
makes no event.
"""

from typing import Any, NamedTuple

from tailrace_gateway.errors import ApiError
from tailrace_runtime.encoding.records import BadRecord, validate
from tailrace_runtime.events import LastEvent
from tailrace_schemas.records.clean import CLIENT_DISCONNECTED, Aborted, Delivery, cancellation
from tailrace_schemas.records.tokens import Cancelled, Failed, Failure


class Verdict(NamedTuple):
    t: float
    error: Failure
    # None if nothing says that the client missed any.
    events_sent: int | None = None


def gateway_verdict(entry: dict[str, Any]) -> Verdict | None:
    """The failures that engines and the pipeline write name an attempt."""
    try:
        sent = validate(Delivery, entry).events_sent if "events_sent" in entry else None
        if entry.get("type") == "failed" and entry.get("attempt") is None:
            failed = validate(Failed, entry)
            return Verdict(failed.t, failed.error, sent)
        if entry.get("type") == "cancelled" and entry.get("reason") == CLIENT_DISCONNECTED:
            return Verdict(validate(Cancelled, entry).t, cancellation(CLIENT_DISCONNECTED), sent)
    except BadRecord:
        pass
    return None


def pipeline_verdict(last: LastEvent | None) -> Verdict | None:
    """As the APIs word it."""
    if not (last and last.is_error):
        return None
    try:
        t, failure = validate(Aborted, last.payload).t, validate(Failure, last.payload)
    except BadRecord:
        return None
    return Verdict(t, ApiError.from_failure(failure).as_failure())
