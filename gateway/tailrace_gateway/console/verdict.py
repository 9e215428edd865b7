"""Finds the verdict: the error that a stream's client received.

Usually that is the stream's last event. But a gateway may end an answer itself, as when no pipeline reads the
lane in time, while the engine finishes normally. The gateway's entry then comes after the stream's end in the
lane, and produces no event. A gateway that dies tells its client nothing, so the last event counts only with
the gateway's receipt.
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
    # This is None unless the log records how many events the client was sent.
    events_sent: int | None = None


def gateway_verdict(entry: dict[str, Any]) -> Verdict | None:
    """Return the verdict in an entry that a gateway wrote. Engine and pipeline failures name an attempt."""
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


def is_receipt(entry: dict[str, Any]) -> bool:
    """Return whether a gateway confirms by this entry that it passed the stream's own end on."""
    return entry.get("type") == "delivered" and not entry.get("is_presumed")


def pipeline_verdict(last: LastEvent | None) -> Verdict | None:
    """Return the error in the stream's last event, worded as the APIs report it."""
    if not (last and last.is_error):
        return None
    try:
        t, failure = validate(Aborted, last.payload).t, validate(Failure, last.payload)
    except BadRecord:
        return None
    return Verdict(t, ApiError.from_failure(failure).as_failure())
