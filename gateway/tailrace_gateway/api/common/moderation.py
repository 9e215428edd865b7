"""The `moderation` field of a request and of its answer, in chat and Responses."""

from typing import Any

from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_schemas.api.generation import ModerationOptions
from tailrace_schemas.records.guards import RequestedModeration


def ask_for_moderation(
    generation: GenerationRequest, options: ModerationOptions | None, caller: Caller
) -> None:
    """Have the output judged. `InputGuard` has judged the input already."""
    if options:
        generation.moderation = RequestedModeration(model=options.model, blocks=options.blocks("output"))
        generation.view |= moderation_view(options, caller)


def moderation_view(options: ModerationOptions | None, caller: Caller) -> dict[str, Any]:
    return {"moderation": {"model": options.model, "input": caller.input_moderation}} if options else {}


def moderation_field(
    view: dict[str, Any], outputs: list[dict[str, Any]], *, as_lists: bool
) -> dict[str, Any]:
    """Return the answer's field, if it was asked for. `outputs` has the `moderation` event of each choice."""
    if not (asked := view.get("moderation")):
        return {}

    def shown(results: list[dict[str, Any]]) -> dict[str, Any]:
        problem = next(
            (one["error"] for one in results if "error" in one), None if results else "it has not ended"
        )
        if problem:
            return {"type": "error", "code": "moderation_failed", "message": f"It was not judged: {problem}"}
        typed = [{"type": "moderation_result", "model": asked["model"], **result} for result in results]
        return (
            {"type": "moderation_results", "model": asked["model"], "results": typed}
            if as_lists
            else typed[0]
        )

    return {"moderation": {"input": shown([asked["input"]]), "output": shown(outputs)}}
