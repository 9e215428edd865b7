"""`/classify` and `/v1/moderations`: a sequence classifier gives each text a probability for each label."""

from tailrace_gateway.api.common.errors import invalid, required, unsupported
from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.common.sampling import is_token_ids
from tailrace_gateway.api.pooling.generation import Inputs, pooling_generation, read_prompts
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_schemas.api.pooling import MAX_INPUTS, ClassifyRequest, ModerationRequest
from tailrace_schemas.records.job import Pooling, TokenIds

_OPENAI_MODELS = ("omni-moderation-", "text-moderation-")


class ClassifierRequests:
    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog

    async def classify(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Sort texts into a model's classes."""
        asked = await body.parse(ClassifyRequest)
        model = await self._catalog.model(
            asked.model,
            caller.allowed_models,
            "classify",
            has_token_ids=is_token_ids(body.fields.get("input")),
        )
        assert model.card.pooler
        prompts = await read_prompts(asked, model, caller)
        generation = pooling_generation("classify", "classify-", asked, model, prompts, Pooling())
        generation.view = {"labels": model.card.pooler.labels}
        generation.weight += body.weight
        return generation

    async def create_moderation(self, body: JsonBody, caller: Caller) -> GenerationRequest:
        """Check whether texts are harmful."""
        asked = await body.parse(ModerationRequest)
        texts, name = _texts(asked), asked.model
        if name and name.startswith(_OPENAI_MODELS) and not self._catalog.knows(name):
            name = None
        model = await self._catalog.model(name, caller.allowed_models, "classify")
        pooler, framing = model.card.pooler, model.prompter.framing
        assert pooler
        if not pooler.activates:
            message = f"The model {model.name!r} is a regression, and gives no probabilities. Use /classify."
            raise invalid("model", message, "unsupported_feature")
        inputs, special_tokens = (
            Inputs(asked, model, caller, may_cut=False),
            len(framing.opening + framing.closing),
        )
        room, counts = inputs.room(special_tokens), []
        prompts: list[TokenIds] = []
        for param, text in texts.items():
            tokens = await inputs.tokens(text, param)
            if not tokens and not special_tokens:
                # A model needs a token to read.
                tokens = await inputs.tokens(" ", param)
            starts = _window_starts(len(tokens), room)
            if len(prompts) + len(starts) > MAX_INPUTS:
                message = (
                    f"The texts need more than {MAX_INPUTS} windows of {room} tokens. Send less at once."
                )
                raise invalid(param, message, "context_length_exceeded")
            counts.append(len(starts))
            for start in starts:
                window = framing.opening + tokens[start : start + room] + framing.closing
                prompts.append(inputs.checked(window, param))
        generation = pooling_generation("moderations", "modr-", asked, model, prompts, Pooling())
        generation.view = pooler.model_dump(include={"labels", "harmless_labels", "is_multi_label"})
        generation.view["windows"] = counts
        generation.weight += body.weight
        return generation


def _texts(asked: ModerationRequest) -> dict[str, str]:
    """Return the text of each result, under its place in the request."""
    if isinstance(asked.input, str):
        return {"input": asked.input}
    if isinstance(asked.input[0], str):
        return {f"input[{index}]": text for index, text in enumerate(asked.input)}
    texts = []
    for index, part in enumerate(asked.input):
        if part.type != "text":
            raise unsupported(
                f"input[{index}]", f"`input[{index}]` is an image, but only text can be moderated."
            )
        texts.append(required(part.text, f"input[{index}].text"))
    return {"input": "\n".join(texts)}


def _window_starts(length: int, room: int) -> list[int]:
    """Overlap by a quarter, so that a phrase on one window's edge is whole in the next. The last is full."""
    last = max(length - room, 0)
    return [*range(0, last, room - room // 4), last]
