"""Keeps what the mirror of a request needs."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from tailrace_gateway.api.common.sampling import is_token_ids
from tailrace_gateway.types import Caller, GenerationRequest, Origin

_FIELDS_OF_TOKEN_IDS = ("logit_bias", "allowed_token_ids", "stop_token_ids")


def allow_mirror(
    generation: GenerationRequest,
    fields: dict[str, Any],
    prepare: Callable[[Caller], Awaitable[GenerationRequest]],
) -> GenerationRequest:
    """Let a request be mirrored, if it was drawn for that. `prepare` makes it again from the same body."""
    if generation.model.mirror and not generation.stops_after and fields.get("store") in (None, True):
        has_ids = is_token_ids(fields.get("prompt") or fields.get("input"))
        generation.origin = Origin(prepare, has_ids or any(map(fields.get, _FIELDS_OF_TOKEN_IDS)))
        generation.calls_salt = secrets.token_hex(16) if generation.parsing.tools else None
    return generation
