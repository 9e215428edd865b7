"""`/v1/embeddings`, `/v1/rerank`, `/v1/score`, `/classify` and `/v1/moderations`."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AliasChoices, Field

from tailrace_schemas.api.base import (
    MAX_INT32,
    MAX_INT64,
    WHOLE,
    Body,
    Items,
    JsonObject,
    Label,
    LooseLabel,
    Name,
    Reply,
    TokenId,
    UserFields,
    absent_means,
)

MAX_INPUTS = 2048
Count: TypeAlias = Annotated[int, Field(ge=0, le=MAX_INT32), WHOLE]
Texts: TypeAlias = str | Annotated[Items[str], Field(min_length=1, max_length=MAX_INPUTS)]


class PoolingRequest(UserFields):
    model: Name | None = Field(
        default=None, description="It may be left out if only one model has this task."
    )
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=MAX_INT64), WHOLE] | None = Field(
        default=None, description="Keep this many tokens of each input; -1 for as many as fit."
    )
    truncation_side: Literal["left", "right"] | None = absent_means("right", "The side that is cut off.")
    use_activation: bool | None = Field(
        default=None, description="Whether to normalise embeddings, or turn logits into probabilities."
    )
    priority: Annotated[int, Field(ge=-MAX_INT64, le=MAX_INT64), WHOLE] | None = absent_means(0)
    cache_salt: Label | None = None
    request_id: LooseLabel = Field(default=None, description="Alternative to the header `X-Request-Id`.")
    engine_options: JsonObject | None = Field(default=None, description="Options for the `script` engine.")

    refused: ClassVar[dict[str, Any]] = {
        "padding": "do_not_pad",
        "mm_processor_kwargs": None,
        "chat_template_kwargs": None,
        "instruction": None,
    }


class InputRequest(PoolingRequest):
    input: Texts | Items[TokenId] | Annotated[Items[Items[TokenId]], Field(max_length=MAX_INPUTS)] = Field(
        description="Text or token ids, or a list of either."
    )
    add_special_tokens: bool | None = absent_means(True)

    refused: ClassVar[dict[str, Any]] = PoolingRequest.refused | {"messages": None}


class EmbeddingRequest(InputRequest):
    encoding_format: Literal["float", "base64"] | None = absent_means(
        "float", "Gives each vector as a list of numbers, or as its bytes in base 64."
    )
    dimensions: Annotated[Count, Field(ge=1)] | None = Field(
        default=None, description="Shortens each vector to this size. Only a Matryoshka model allows it."
    )
    embed_dtype: Literal["float32"] | None = Field(
        default=None, description="The type of the numbers in base 64."
    )
    endianness: Literal["little", "native"] | None = Field(
        default=None, description="The order of the bytes in base 64."
    )


class ClassifyRequest(InputRequest):
    """Each input gets a probability for each of the model's labels."""


class ModerationPart(Body):
    type: Literal["text", "image_url"] = Field(description="Images are refused.")
    text: str | None = None


class ModerationRequest(PoolingRequest):
    """A text that is too long for the model is read in overlapping windows, and never cut."""

    input: Texts | Annotated[Items[ModerationPart], Field(min_length=1, max_length=MAX_INPUTS)] = Field(
        description="Each string gets a result. A list of parts is one text."
    )
    truncate_prompt_tokens: None = None
    truncation_side: None = None
    use_activation: None = None


class PairRequest(PoolingRequest):
    """A query and a document that are too long for the model are cut, the longer one first."""

    max_tokens_per_query: Count | None = absent_means(0, "A longer query is cut; 0 for no limit.")
    max_tokens_per_doc: Count | None = absent_means(0, "A longer document is cut; 0 for no limit.")


class Document(Body):
    text: str


class RerankRequest(PairRequest):
    query: str = Field(description="The text that the documents are ranked against.")
    documents: str | Annotated[Items[str | Document], Field(min_length=1, max_length=MAX_INPUTS)] = Field(
        description="The documents to rank, as strings or as objects with `text`."
    )
    top_n: Count | None = absent_means(0, "How many of the best to return; 0 for all.")
    return_documents: bool | None = absent_means(True, "Each result repeats its document.")

    refused: ClassVar[dict[str, Any]] = PairRequest.refused | {
        "rank_fields": ["text"],
        "max_chunks_per_doc": 1,
    }


class ScoreRequest(PairRequest):
    """A request with one query for all documents, or one query for each document."""

    queries: Texts = Field(
        validation_alias=AliasChoices("queries", "text_1", "data_1"),
        description="One query for all documents, or one for each. Also named `text_1` or `data_1`.",
    )
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items"),
        description="The texts to score. Also named `text_2`, `data_2` or `items`.",
    )


class PoolingUsage(Reply):
    prompt_tokens: int
    total_tokens: int


class PoolingAnswer(Reply):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: PoolingUsage


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(PoolingAnswer):
    data: list[Embedding]


class Score(Reply):
    object: Literal["score"]
    index: int
    score: float


class Scores(PoolingAnswer):
    data: list[Score]


class RankedDocument(Reply):
    text: str


class Ranked(Reply):
    index: int
    relevance_score: float
    document: RankedDocument | None = None


class Ranking(PoolingAnswer):
    results: list[Ranked]


class Classification(Reply):
    index: int
    label: str = Field(description="The likeliest label.")
    probs: list[float]
    num_classes: int


class ClassificationUsage(PoolingUsage):
    completion_tokens: Literal[0]


class Classifications(PoolingAnswer):
    usage: ClassificationUsage
    data: list[Classification]


class Moderation(Reply):
    flagged: bool = Field(description="Whether a category is true that is not a harmless label.")
    categories: dict[str, bool] = Field(description="The model's labels, and OpenAI's categories.")
    category_scores: dict[str, float]
    category_applied_input_types: dict[str, list[Literal["text"]]] = Field(
        description="Empty for a category that the model lacks."
    )


class Moderations(Reply):
    id: str
    model: str
    results: list[Moderation]
