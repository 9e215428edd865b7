"""Leaves a log line and a count for each refusal, so that an operator sees who is turned away, and why."""

import logging

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError

log = logging.getLogger("tailrace.gateway")
# Their messages name the limit. Others may quote a user's text, which stays out of the log.
_OVER_A_LIMIT = (413, 429, 503)


def note_refusal(error: ApiError, key_name: str | None, **fields: str | None) -> None:
    """`fields` go into the log line."""
    instruments.REFUSALS.labels(error.status, error.code or "").inc()
    about = {
        "key_name": key_name,
        "status": error.status,
        "code": error.code,
        "param": error.param,
        "reason": error.message if error.status in _OVER_A_LIMIT else None,
        "request_id": error.stream_id,
    }
    log.info("Request refused", extra={"fields": about | fields})
