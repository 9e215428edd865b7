"""Logs and counts each refused request, so that an operator sees who is refused, and why."""

import logging

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError

log = logging.getLogger("tailrace.gateway")
# Errors with these statuses name a limit. Others may quote a user's text, which must stay out of the log.
_OVER_A_LIMIT = (413, 429, 503)


def note_refusal(error: ApiError, key_name: str | None, **fields: str | None) -> None:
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
