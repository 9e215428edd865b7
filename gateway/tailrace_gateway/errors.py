"""An error that a client is told about."""

from tailrace_schemas.tokens import Failure


class ApiError(Exception):
    """Rendered in the shape of the API whose route raised it."""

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
        # Of the stream that it ended, if there was one yet.
        self.stream_id: str | None = None

    @classmethod
    def from_failure(cls, failure: Failure) -> "ApiError":
        return cls(failure.status, failure.message, param=failure.param, code=failure.code)
