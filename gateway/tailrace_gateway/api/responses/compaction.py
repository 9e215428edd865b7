"""When a history is compacted, and the request with which the model summarizes it."""

from tailrace_gateway.api.responses.builder import ResponseBuilder
from tailrace_gateway.api.responses.history import History
from tailrace_gateway.api.responses.items import SETTING_ITEMS, message_item
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_schemas.api.response_items import CompactionTrigger
from tailrace_schemas.api.responses import ResponseRequest

# A summary may take this share of the context, so a history is compacted while that much is still free.
SUMMARY_SHARE = 1 / 4
_INSTRUCTION = (
    "Write a summary of this conversation for an assistant who will continue it and sees nothing else. "
    "Give the user's goals and wishes, what has been decided and done, the facts and tool results that still "
    "matter, with exact names and numbers, and what is left to do. Write only the summary."
)
# The summary's request has only these fields of the caller's. The others would shape it like an answer.
_KEPT_FIELDS = (
    *("model", "instructions", "reasoning", "chat_template_kwargs", "temperature", "top_p", "seed"),
    *("user", "safety_identifier", "metadata", "cache_salt", "prompt_cache_key", "session_id"),
    *("conversation", "store", "priority", "engine_options", "truncation"),
)


def has_trigger(asked: ResponseRequest) -> bool:
    return isinstance(asked.input, list) and any(isinstance(item, CompactionTrigger) for item in asked.input)


def is_too_long(asked: ResponseRequest, generation: GenerationRequest) -> bool:
    """Return whether the request's `context_management` asks for a summary before this turn."""
    if not asked.context_management or generation.stops_after:
        return False
    longest = int(generation.model.card.max_model_len * (1 - SUMMARY_SHARE))
    return len(generation.prompts[0]) > min(asked.context_management[0].compact_threshold or longest, longest)


async def summary_generation(
    builder: ResponseBuilder, asked: ResponseRequest, history: History, caller: Caller
) -> GenerationRequest:
    said = History(weight=history.weight, users=history.users)
    said.extend(None, [item for item in history.items if item["type"] not in SETTING_ITEMS])
    asking = ResponseRequest.model_construct(**{name: getattr(asked, name) for name in _KEPT_FIELDS})
    generation = await builder.generation(
        asking, said.followed_by([message_item("user", [_INSTRUCTION])]), caller
    )
    longest = max(int(generation.model.card.max_model_len * SUMMARY_SHARE), 1)
    generation.sampling.max_tokens = min(generation.sampling.max_tokens, longest)
    return generation
