"""Errors in the shape that each API's clients expect."""

from typing import Any, TypeVar

from tailrace_gateway.errors import ApiError
from tailrace_schemas.records.tokens import Failure

T = TypeVar("T")

_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, param=param, code=code)


def unsupported(param: str, message: str) -> ApiError:
    return invalid(param, message, "unsupported_parameter")


def required(value: T | None, param: str) -> T:
    if value is None:
        raise invalid(param, f"`{param}` is required.", "missing_required_parameter")
    return value


def quoted(text: str) -> str:
    """Quote a client's text, truncated to fit in an error message."""
    return repr(text if len(text) <= 80 else text[:80] + "...")


def event_error(payload: dict[str, Any]) -> ApiError:
    """Convert the payload of a clean `error` event to an `ApiError`."""
    return ApiError.from_failure(Failure.model_validate(payload))


def openai_error(error: ApiError, stream_id: str | None = None) -> dict[str, Any]:
    kind = _SHARED_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    # OpenAI gives this one code as the type too.
    kind = error.code if error.code == "insufficient_quota" else kind
    detail = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": detail | _stream_id_field(stream_id)}


def anthropic_error(error: ApiError, stream_id: str | None = None) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message} | _stream_id_field(stream_id)}


def error_body(path: str, error: ApiError, stream_id: str | None = None) -> dict[str, Any]:
    return (anthropic_error if path.startswith("/v1/messages") else openai_error)(error, stream_id)


def _stream_id_field(stream_id: str | None) -> dict[str, str]:
    """Return the `stream_id` field. It belongs inside `error`, the only part that OpenAI's SDK keeps."""
    return {"stream_id": stream_id} if stream_id else {}
