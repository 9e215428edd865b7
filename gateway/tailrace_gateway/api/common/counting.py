"""Answers the routes that count a prompt's tokens."""

from collections.abc import Iterable, Iterator, Sequence

from tailrace_gateway.api.common.operations import Outcome
from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.prompting import Prompt
from tailrace_gateway.types import GenerationRequest, ServedModel, WholeRenderer
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.heartbeats import IMAGES
from tailrace_schemas.records.job import Parsing, Sampling


def token_count(model: ServedModel, prompt: Prompt, weight: int, **fields: str) -> Outcome:
    """Return `input_tokens` and the given fields, or a generation request if an engine must count."""
    if not prompt.images:
        return {**fields, "input_tokens": len(prompt.tokens)}
    # Only an engine has the image processor that determines how many tokens an image takes.
    return GenerationRequest(
        api="count_tokens",
        id_prefix="count_",
        model=model,
        prompts=[prompt.tokens],
        sampling=Sampling(max_tokens=1),
        parsing=Parsing(),
        stream=False,
        images=prompt.images,
        stops_after="measuring",
        required_features=[IMAGES],
        view=fields,
        weight=weight,
    )


class CountRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        *_, (_, _, ending) = choices[0]
        yield encode(self.head.view | {"input_tokens": ending["usage"]["prompt_tokens"]})
