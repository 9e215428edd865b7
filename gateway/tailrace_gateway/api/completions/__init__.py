"""`/v1/completions`."""

from array import array
from typing import Any, cast

from tailrace_gateway.api.common.choices import choices_view
from tailrace_gateway.api.common.constraints import response_format_shape
from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.api.common.operations import Inquiry, Operation
from tailrace_gateway.api.common.orders import Draft, cache_owner, text_order
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller, Order
from tailrace_schemas.api.base import MAX_CHOICES
from tailrace_schemas.api.completions import Completion, CompletionRequest
from tailrace_schemas.job import TokenIds

# Each prompt is echoed `n` times, so a small request could otherwise ask for gigabytes.
MAX_ECHOED_TOKENS = 4 << 20


async def create_completion(inquiry: Inquiry) -> Order:
    """Continue one prompt, or each of a batch."""
    return await prepare(inquiry.body, inquiry.caller, inquiry.hub)


async def prepare(body: dict[str, Any], caller: Caller, hub: Hub) -> Order:
    asked = parse(CompletionRequest, body)
    batch, n = _batch(asked), asked.n or 1
    if len(batch) * n > MAX_CHOICES:
        raise invalid("n", f"{len(batch)} prompts times `n` make more than {MAX_CHOICES} choices.")
    if asked.echo and asked.logprobs is not None:
        raise unsupported(
            "echo", "`echo` with `logprobs` asks for the prompt's logprobs, which are not supported."
        )
    model = await hub.catalog.model(asked.model)
    prompts: list[TokenIds] = []
    for prompt in batch:
        if isinstance(prompt, str):
            special = asked.add_special_tokens is not False
            prompts.append(await model.prompter.text(prompt, special, cache_owner(caller.key_name, asked)))
        else:
            check_token_ids(prompt, model.card, "prompt")
            prompts.append(array("I", prompt))
    shape = response_format_shape(asked.response_format)
    draft = Draft("completions", "cmpl-", asked, "prompt", asked.max_tokens, asked.logprobs, shape)
    order = await text_order(draft, model, prompts)
    order.n = n
    order.view = choices_view(asked, asked.logprobs is not None)
    if asked.echo:
        if n * sum(map(len, order.prompts)) > MAX_ECHOED_TOKENS:
            raise invalid("echo", f"`echo` would repeat more than {MAX_ECHOED_TOKENS} tokens.")
        order.view["echo"] = [
            sent if isinstance(sent, str) and len(kept) == len(tokens) else await model.prompter.decode(kept)
            for sent, tokens, kept in zip(batch, prompts, order.prompts, strict=True)
        ]
    return order


def _batch(asked: CompletionRequest) -> list[str | list[int]]:
    prompt = asked.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)


OPERATIONS = [
    Operation(
        "POST",
        "/v1/completions",
        create_completion,
        Completion,
        (CompletionRequest,),
        streams=True,
        headers=("Tailrace-Resumable",),
    )
]
