"""`/v1/completions`."""

from array import array
from typing import Any, ClassVar, cast

from aiohttp import web

from tailrace_gateway.api.common.choices import ChoicesRenderer, choices_view, token_logprobs
from tailrace_gateway.api.common.constraints import response_format_shape
from tailrace_gateway.api.common.errors import invalid, unsupported
from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.api.common.orders import Draft, cache_owner, text_order
from tailrace_gateway.api.common.sampling import check_token_ids
from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.ports import CORE
from tailrace_schemas.api.base import MAX_CHOICES
from tailrace_schemas.api.completions import Completion, CompletionRequest
from tailrace_schemas.clean import Event
from tailrace_schemas.job import TokenIds
from tailrace_schemas.results import Head

# Each prompt is echoed `n` times, so a small request could otherwise ask for gigabytes.
MAX_ECHOED_TOKENS = 4 << 20


async def create_completion(request: web.Request) -> web.StreamResponse:
    """Continue one prompt, or each of a batch."""
    core = request.app[CORE]
    asked = parse(CompletionRequest, await core.body(request))
    batch, n = _batch(asked), asked.n or 1
    if len(batch) * n > MAX_CHOICES:
        raise invalid("n", f"{len(batch)} prompts times `n` make more than {MAX_CHOICES} choices.")
    if asked.echo and asked.logprobs is not None:
        raise unsupported(
            "echo", "`echo` with `logprobs` asks for the prompt's logprobs, which are not supported."
        )
    model = await core.model(asked.model)
    prompts: list[TokenIds] = []
    for prompt in batch:
        if isinstance(prompt, str):
            special = asked.add_special_tokens is not False
            prompts.append(
                await model.prompter.text(prompt, special, cache_owner(core.tenant(request), asked))
            )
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
    return await core.answer(request, order)


def _batch(asked: CompletionRequest) -> list[str | list[int]]:
    prompt = asked.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)


class CompletionsRenderer(ChoicesRenderer):
    chunk_object = whole_object = "text_completion"
    nothing: ClassVar[dict[str, Any]] = {"text": ""}

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._before = [b'%b{"index":%d,"text":' % (self._start, index) for index in range(head.choices)]
        self._after = b',"logprobs":null,"finish_reason":null}' + self._end
        self._offsets: dict[int, int] = {}

    def opening(self) -> bytes:
        echoes = ((choice, self._echo(choice)) for choice in range(self.head.choices))
        return b"".join(self._chunk(choice, {"text": echo}) for choice, echo in echoes if echo)

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind != "text":
            return self._render_shared(choice, kind, payload)
        if self._held:
            return self._chunk(choice, {"text": payload})
        return b"%b%b%b" % (self._before[choice], encode(payload), self._after)

    def _echo(self, choice: int) -> str:
        prompts: list[str] = self.head.view.get("echo", [])
        return prompts[choice * len(prompts) // self.head.choices] if prompts else ""

    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets.get(choice, 0))
            self._offsets[choice] = offsets[-1] + len(entry["token"])
        shown = token_logprobs(entries, self._token_ids)
        return {
            "tokens": [entry["token"] for entry in shown],
            "token_logprobs": [entry["logprob"] for entry in shown],
            # The sampled token is always among them, as at OpenAI.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in shown
            ],
            "text_offset": offsets,
        }

    def _whole_choice(self, index: int, events: list[Event]) -> dict[str, Any]:
        self._offsets.pop(index, None)
        choice = super()._whole_choice(index, events)
        return choice | {"text": self._echo(index) + choice["text"]}

    def _fold(self, events: list[Event]) -> dict[str, Any]:
        return {"text": "".join(payload for _, kind, payload in events if kind == "text")}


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
