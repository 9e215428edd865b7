"""Errors that are returned to clients."""

from tailrace_schemas.records.clean import cancellation
from tailrace_schemas.records.tokens import GATEWAY_LOST, Failure

_GATEWAY_LOST = cancellation(GATEWAY_LOST)


class ApiError(Exception):
    """An error that is rendered in the format of the API whose route raised it."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.retry_after = retry_after or (1 if status in (429, 503) else None)
        # The id of the stream that this error ended, if the request had a stream already.
        self.stream_id: str | None = None

    @classmethod
    def from_failure(cls, failure: Failure) -> "ApiError":
        # The log records this as a cancellation, since no reader was left. But the client did not cancel.
        if failure == _GATEWAY_LOST:
            return cls(500, "The gateway that held this stream was lost.", code=GATEWAY_LOST)
        return cls(failure.status, failure.message, param=failure.param, code=failure.code)

    def as_failure(self) -> Failure:
        return Failure(
            code=self.code or "gateway_error", message=self.message, status=self.status, param=self.param
        )


def gateway_failed() -> ApiError:
    """Return the error that a client gets for an unexpected exception."""
    return ApiError(500, "The gateway failed; its log has the cause.")


def database_unavailable(problem: str) -> ApiError:
    """Return the error that a client gets. The problem names the database, so only the log has it."""
    return ApiError(
        503, "The database is unavailable; try again. The server's log says why.", code="unavailable"
    )
