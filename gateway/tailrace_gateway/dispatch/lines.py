"""A line of a batch, or a submission: `{"custom_id", "url", "body"}`."""

from typing import Any, NamedTuple

from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.operations import JsonBody, Operation
from tailrace_gateway.errors import ApiError
from tailrace_runtime.encoding.json_size import MAX_DEPTH, MAX_HEAVY_VALUES, JsonSize
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.text import Utf8Transcoder
from tailrace_schemas.api.batches import MAX_CUSTOM_ID_LENGTH


class Line(NamedTuple):
    custom_id: str
    fields: dict[str, Any]

    @property
    def model(self) -> str | None:
        body = self.fields.get("body")
        return body["model"] if isinstance(body, dict) and isinstance(body.get("model"), str) else None

    def operation(self, routes: dict[str, Operation], endpoint: str | None) -> Operation:
        """Look the line's route up. A batch has an endpoint, which its lines need not repeat."""
        url = self.fields.get("url") or endpoint
        route = routes.get(url) if isinstance(url, str) else None
        if route is None or (endpoint and route is not routes[endpoint]):
            wanted = f"the batch's endpoint, {endpoint}" if endpoint else f"one of {', '.join(routes)}"
            raise invalid("url", f"`url` is {quoted(str(url))}, and must be {wanted}.", "invalid_url")
        if self.fields.get("method") not in (None, "POST"):
            raise invalid("method", "`method` must be POST.")
        return route

    def body(self, extent: JsonSize) -> JsonBody:
        if not isinstance(body := self.fields.get("body"), dict):
            raise invalid("body", "`body` must be a JSON object.", "missing_required_parameter")
        if extent.depth > MAX_DEPTH + 1:
            raise invalid("body", f"The request body is nested more than {MAX_DEPTH} deep.", "invalid_json")
        if body.get("stream"):
            raise invalid("stream", "A queued request cannot be streamed; leave `stream` out.")
        return JsonBody(body, extent.footprint)


def too_long(max_bytes: int) -> ApiError:
    return ApiError(413, f"The line is over {max_bytes} bytes.", code="request_too_large")


def read_line(text: bytes, max_bytes: int) -> Line:
    """Parse a line. Raise `ApiError` only if not even its `custom_id` can be read."""
    if len(text) > max_bytes:
        raise too_long(max_bytes)
    try:
        text = Utf8Transcoder().feed(text, final=True)
        # A shorter line cannot hold too many values.
        if len(text) > MAX_HEAVY_VALUES and (excess := JsonSize().add(text).excess):
            raise ApiError(413, f"The line holds {excess}.", code="request_too_large")
        fields = loads(text)
    except ValueError as error:
        raise invalid(None, f"The line is not valid JSON: {error}.", "invalid_json_line") from None
    if not isinstance(fields, dict):
        raise invalid(None, "The line must be a JSON object.", "invalid_json_line")
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID_LENGTH:
        message = f"`custom_id` must be a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters."
        raise invalid("custom_id", message, "invalid_custom_id")
    return Line(custom_id, fields)
