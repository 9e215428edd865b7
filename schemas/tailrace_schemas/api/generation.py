"""The options that every generating API takes, with vLLM's names and meanings."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import ConfigDict, Field, model_validator

from tailrace_schemas.api.base import (
    MAX_INT32,
    MAX_INT64,
    MAX_LISTED_TOKENS,
    MAX_N,
    MAX_SCHEMA_BYTES,
    WHOLE,
    Body,
    Items,
    JsonObject,
    JsonSchema,
    Label,
    LogprobCount,
    LooseLabel,
    Name,
    Reply,
    Stop,
    TokenId,
    UserFields,
    absent_means,
    at_most,
)

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity: TypeAlias = Literal["low", "medium", "high"]
Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
ThinkingBudget: TypeAlias = Annotated[int, Field(ge=-1, le=MAX_INT32), WHOLE]
GrammarText: TypeAlias = Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_BYTES)]
Choices: TypeAlias = Annotated[Items[Label], Field(min_length=1, max_length=4096)]
MAX_PATTERN_SIZE = 1024


class StructuredOutputs(Body):
    """vLLM's constraints on the output. Give one."""

    model_config = ConfigDict(extra="allow")

    json_: JsonSchema | GrammarText | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: GrammarText | None = None
    choice: Choices | None = None
    grammar: GrammarText | None = None
    structural_tag: JsonObject | GrammarText | None = None

    refused: ClassVar[dict[str, Any]] = {
        "whitespace_pattern": None,
        "disable_any_whitespace": None,
        "disable_additional_properties": None,
    }


class PromptCacheOptions(Body):
    prewarm: bool | None = absent_means(False, "The engine reads the prompt, and writes nothing.")


class RepetitionDetection(Body):
    """Ends a choice with `length` once its last tokens are `min_count` copies of one pattern, as in vLLM."""

    max_pattern_size: Annotated[int, Field(ge=0, le=MAX_PATTERN_SIZE), WHOLE] = Field(
        default=0, description="The longest pattern, in tokens. 0 turns detection off."
    )
    min_pattern_size: Annotated[int, Field(ge=0, le=MAX_PATTERN_SIZE), WHOLE] = 0
    min_count: Annotated[int, Field(ge=0, le=MAX_INT32), WHOLE] = 0

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must not exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self


class ModerationMode(Body):
    mode: Literal["score", "block"]


class ModerationPolicy(Body):
    input: ModerationMode | None = None
    output: ModerationMode | None = None


class ModerationOptions(Body):
    """Has a classifier of this server score the input and the output, and perhaps block them."""

    model: Name
    policy: ModerationPolicy | None = None

    def blocks(self, side: Literal["input", "output"]) -> bool:
        chosen = getattr(self.policy, side, None)
        return chosen is not None and chosen.mode == "block"


class ModerationReport(Reply):
    """Each side is a result of `/v1/moderations`, or an error. In chat, it is a list of results."""

    input: dict[str, Any]
    output: dict[str, Any]


class Generation(UserFields):
    model: Name | None = None
    stream: bool | None = absent_means(False)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = absent_means(1)
    top_p: Annotated[float, Field(ge=0, le=1)] | None = absent_means(1)
    top_k: Annotated[int, Field(ge=-1, le=MAX_INT32), WHOLE] | None = absent_means(0)
    min_p: Annotated[float, Field(ge=0, le=1)] | None = absent_means(0)
    presence_penalty: Penalty | None = absent_means(0)
    frequency_penalty: Penalty | None = absent_means(0)
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = absent_means(1)
    repetition_detection: RepetitionDetection | None = None
    seed: Annotated[int, Field(ge=-MAX_INT64 - 1, le=MAX_INT64), WHOLE] | None = None
    logit_bias: (
        Annotated[dict[str, float], Field(max_length=MAX_LISTED_TOKENS), at_most(MAX_LISTED_TOKENS)] | None
    ) = None
    allowed_token_ids: Annotated[Items[TokenId], Field(min_length=1, max_length=1 << 20)] | None = None
    bad_words: Annotated[Items[Name], Field(max_length=MAX_LISTED_TOKENS)] | None = None
    min_tokens: Annotated[int, Field(ge=0, le=MAX_INT32), WHOLE] | None = absent_means(0)
    thinking_token_budget: ThinkingBudget | None = absent_means(
        -1, "Reasoning is closed after this many tokens; -1 for no limit."
    )
    stop: Stop | None = None
    stop_token_ids: Annotated[Items[TokenId], Field(max_length=MAX_LISTED_TOKENS)] | None = None
    include_stop_str_in_output: bool | None = absent_means(False)
    ignore_eos: bool | None = absent_means(False)
    skip_special_tokens: bool | None = absent_means(True)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=MAX_INT64), WHOLE] | None = Field(
        default=None, description="Keep this many tokens of the prompt; -1 for as many as fit."
    )
    truncation_side: Literal["left", "right"] | None = absent_means("left")
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | GrammarText | None = None
    guided_regex: GrammarText | None = None
    guided_choice: Choices | None = None
    guided_grammar: GrammarText | None = None
    priority: Annotated[int, Field(ge=-MAX_INT64, le=MAX_INT64), WHOLE] | None = absent_means(0)
    cache_salt: Label | None = None
    prompt_cache_key: Label | None = Field(
        default=None, description="Requests with the same key prefer the same engine."
    )
    prompt_cache_options: PromptCacheOptions | None = None
    session_id: LooseLabel = Field(default=None, description="vLLM's name for `prompt_cache_key`.")
    request_id: LooseLabel = Field(default=None, description="Alternative to the header `X-Request-Id`.")
    mm_processor_kwargs: Any = Field(default=None, description="Refused with images: set it on the engine.")
    engine_options: JsonObject | None = Field(default=None, description="Passed to the engine unchanged.")
    vllm_xargs: JsonObject | None = Field(default=None, description="vLLM's name for `engine_options`.")

    # These unsupported options would change the answer, so each is refused unless it has the neutral value
    # given here. Null, false and empty values are neutral too.
    refused: ClassVar[dict[str, Any]] = {
        "n": 1,
        "best_of": 1,
        "use_beam_search": None,
        "length_penalty": 1,
        "logits_processors": None,
        "prompt_logprobs": None,
        "logprob_token_ids": None,
        "prompt_embeds": None,
        "watermarking": None,
        "chat_template": None,
        "lora_request": None,
        "kv_transfer_params": None,
        "ec_transfer_params": None,
        "return_token_ids": None,
        "return_token_offsets": None,
        "return_prompt_text": None,
        "return_weight_versions": None,
    }


class JsonSchemaFormat(Body):
    name: Label | None = None
    description: str | None = None
    schema_: JsonSchema = Field(alias="schema", description="The schema. Optional if there is a `name`.")
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _any_object_without_a_schema(cls, value: Any) -> Any:
        """Default the schema to any object, unless unknown keys suggest that the schema was misplaced."""
        if not isinstance(value, dict) or value.get("schema") is not None or "name" not in value:
            return value
        is_bare = value.keys() <= {"name", "description", "schema", "strict"}
        return value | {"schema": {"type": "object"}} if is_bare else value


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    format: JsonObject | None = Field(default=None, description="A structural tag's xgrammar format.")
    structures: Items[JsonObject] | None = Field(default=None, description="Part of a legacy structural tag.")
    triggers: Items[str] | None = Field(default=None, description="Part of a legacy structural tag.")


class StreamOptions(Body):
    include_usage: bool | None = absent_means(False)
    continuous_usage_stats: bool | None = absent_means(
        False, "With `include_usage`, every chunk counts its choice's tokens so far."
    )


class ChoicesGeneration(Generation):
    """The options that chat and completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_N), WHOLE] | None = absent_means(1)
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = absent_means(
        False, "Write the tokens in logprobs as `token_id:N`."
    )

    return_token_ids: bool | None = absent_means(False, "Adds `token_ids` and `prompt_token_ids`.")
    prompt_logprobs: LogprobCount | Literal[False] | None = Field(
        default=None, description="Adds prompt logprobs, each with this many alternatives. Not streamed."
    )

    refused: ClassVar[dict[str, Any]] = {
        name: neutral
        for name, neutral in Generation.refused.items()
        if name not in ("n", "return_token_ids", "prompt_logprobs")
    }


class CachedTokens(Reply):
    cached_tokens: int


class ReasoningTokens(Reply):
    reasoning_tokens: int


class UsageSoFar(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionUsage(UsageSoFar):
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class RankedLogprob(Reply):
    logprob: float
    rank: int
    decoded_token: str


# Each item maps the ids of a prompt token and its alternatives to their logprobs. The first item is None.
PromptLogprobList: TypeAlias = list[dict[str, RankedLogprob] | None]


class TopLogprob(Reply):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]
