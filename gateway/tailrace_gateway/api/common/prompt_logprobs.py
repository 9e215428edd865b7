"""The logprobs of a prompt's own tokens: vLLM's `prompt_logprobs`, and `echo` with `logprobs`."""

from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.types import GenerationRequest
from tailrace_schemas.api.generation import ChoicesGeneration
from tailrace_schemas.records.heartbeats import PROMPT_LOGPROBS

# A choice's prompt logprobs arrive as one event, which a streamed answer renders on the event loop.
MAX_PROMPT_LOGPROBS = 1 << 18
MAX_STREAMED_PROMPT_LOGPROBS = 1 << 15


def ask_for_prompt_logprobs(
    generation: GenerationRequest, options: ChoicesGeneration, *, echoes: bool = False
) -> None:
    """Request prompt logprobs if the options need them. Call `apply_choice_options` first."""
    param, alternatives = "logprobs", generation.sampling.logprobs if echoes else None
    if alternatives is not None:
        generation.view["echo_logprobs"] = True
    if options.prompt_logprobs is not None and options.prompt_logprobs is not False:
        param, alternatives = "prompt_logprobs", options.prompt_logprobs
        generation.view["prompt_logprobs"] = True
        if generation.stream or generation.images:
            raise unsupported(param, "`prompt_logprobs` goes with neither `stream` nor images.")
    if alternatives is None:
        return
    if alternatives > (most := generation.model.card.max_logprobs):
        raise invalid(param, f"`{param}` may be {most} at most for this model.")
    limit = MAX_STREAMED_PROMPT_LOGPROBS if generation.stream else MAX_PROMPT_LOGPROBS
    if (count := generation.echoed_tokens * (alternatives + 1)) > limit:
        raise invalid(
            param, f"The prompts would have {count} logprobs, and may have {limit}. Lower `{param}`."
        )
    generation.prompt_logprobs = alternatives
    generation.required_features.append(PROMPT_LOGPROBS)
