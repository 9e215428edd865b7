"""The logprobs of a prompt's own tokens: vLLM's `prompt_logprobs`, and `echo` with `logprobs`."""

from typing import Any

from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.types import Order
from tailrace_schemas.api.generation import ChoicesGeneration
from tailrace_schemas.clean import PromptToken
from tailrace_schemas.heartbeats import PROMPT_LOGPROBS

# Each choice's come as one event, which a stream renders on the event loop.
MAX_PROMPT_LOGPROBS = 1 << 18
MAX_STREAMED_PROMPT_LOGPROBS = 1 << 15


def ask_for_prompt_logprobs(order: Order, options: ChoicesGeneration, *, echoes: bool = False) -> None:
    """After `show_choices`."""
    param, alternatives = "logprobs", order.sampling.logprobs if echoes else None
    if alternatives is not None:
        order.view["echo_logprobs"] = True
    if options.prompt_logprobs is not None and options.prompt_logprobs is not False:
        param, alternatives = "prompt_logprobs", options.prompt_logprobs
        order.view["prompt_logprobs"] = True
        if order.stream or order.images:
            raise unsupported(param, "`prompt_logprobs` goes with neither `stream` nor images.")
    if alternatives is None:
        return
    if alternatives > (most := order.model.card.max_logprobs):
        raise invalid(param, f"`{param}` may be {most} at most for this model.")
    limit = MAX_STREAMED_PROMPT_LOGPROBS if order.stream else MAX_PROMPT_LOGPROBS
    if (count := order.n * sum(map(len, order.prompts)) * (alternatives + 1)) > limit:
        raise invalid(
            param, f"The prompts would have {count} logprobs, and may have {limit}. Lower `{param}`."
        )
    order.prompt_logprobs = alternatives
    order.needs.append(PROMPT_LOGPROBS)


def as_vllm_has_them(tokens: list[PromptToken]) -> list[dict[str, Any] | None]:
    return [
        None,
        *(
            {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": text}
                for token, text, logprob, rank in row
            }
            for row in tokens[1:]
        ),
    ]
