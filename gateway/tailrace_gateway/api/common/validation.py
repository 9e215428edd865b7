"""Parses a body into a pydantic model, or raises a 400 that names the invalid field."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.errors import ApiError

M = TypeVar("M", bound=BaseModel)


def parse(model: type[M], body: Mapping[str, Any]) -> M:
    try:
        parsed = model.model_validate(body)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), body) from None
    refuse(getattr(model, "refused", {}), body)
    return parsed


def parse_part(model: type[M], part: Mapping[str, Any], where: str) -> M:
    try:
        return parse(model, part)
    except ApiError as error:
        raise invalid(f"{where}.{error.param}", f"In `{where}`: {error.message}") from None


def refuse(options: Mapping[str, Any], body: Mapping[str, Any], prefix: str = "") -> None:
    """Raise if the body sets an unsupported option to anything but its neutral value."""
    for name in sorted(options.keys() & body.keys()):
        value = body[name]
        # An empty `web_search_options` turns search on, and `prompt_logprobs: 0` still requests logprobs.
        absent = value is None or value is False or value in ("", [])
        absent = absent or (value == {} and name != "web_search_options")
        if not absent and value != options[name]:
            raise unsupported(prefix + name, f"`{prefix}{name}` is not supported.")


def _explain(errors: list[ErrorDetails], body: Mapping[str, Any]) -> ApiError:
    """Pick one error to report. Each union branch has its own, so take the branch that got furthest."""
    field = _path(errors[0], body)[:1]

    def progress(error: ErrorDetails) -> tuple[list[int], bool, int]:
        # A branch stops at its first bad item, so a later index is further.
        steps = [step if isinstance(step, int) else 0 for step in _path(error, body)]
        if error["type"] == "too_long":
            # Every item up to the maximum length was valid.
            steps.append(error["ctx"]["max_length"])
        had_right_type = not error["type"].endswith("_type")
        return steps, had_right_type, len(error["loc"])

    error = max((error for error in errors if _path(error, body)[:1] == field), key=progress)
    path = _path(error, body)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)[1:]
    if error["type"] == "missing":
        return invalid(param, f"`{param}` is required.", "missing_required_parameter")
    if error["type"] == "none_required":
        return unsupported(param, f"`{param}` is not supported.")
    reason = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    reason = reason.removeprefix("Value error, ").replace(" after validation", "")
    return invalid(param or None, f"Invalid `{param or 'body'}`: {reason[:400]}.")


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """Return the error's location without the names of union branches, which are not in the body."""
    path: list[str | int] = []
    last = len(error["loc"]) - 1
    for position, step in enumerate(error["loc"]):
        if error["type"] == "missing" and position == last:
            path.append(step)
        elif position < last and error["loc"][position + 1] == step and _is_tag(value, step):
            continue
        elif _holds(value, step):
            path.append(step)
            value = value[step]
    return path


def _holds(value: Any, step: str | int) -> bool:
    if isinstance(value, Mapping):
        return step in value
    return isinstance(value, list) and isinstance(step, int)


def _is_tag(value: Any, step: str | int) -> bool:
    """Check for a union tag. In {"type": "function", "function": ...}, a field has the same name."""
    return isinstance(value, Mapping) and value.get("type") == step
