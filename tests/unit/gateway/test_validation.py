"""A field that takes several types is blamed for what is wrong with the type that was sent."""

import pytest

from tailrace_gateway.api.common.validation import parse
from tailrace_gateway.errors import ApiError
from tailrace_schemas.api.completions import CompletionRequest
from tailrace_schemas.api.pooling import EmbeddingRequest


@pytest.mark.parametrize(
    ("model", "body", "param", "words"),
    [
        (EmbeddingRequest, {"input": ["a"] * 2049}, "input", "at most 2048 items, not 2049"),
        (EmbeddingRequest, {"input": [[1]] * 2049}, "input", "at most 2048 items, not 2049"),
        (CompletionRequest, {"prompt": ["a"] * 1025}, "prompt", "at most 1024 items, not 1025"),
        (CompletionRequest, {"prompt": [[1]] * 1025}, "prompt", "at most 1024 items, not 1025"),
        (CompletionRequest, {"prompt": "a", "stop": ["b" * 1025]}, "stop[0]", "at most 1024 characters"),
        (EmbeddingRequest, {"input": [1] * 3000 + [-1]}, "input[3000]", "greater than or equal to 0"),
        (EmbeddingRequest, {"input": [1, 2, "a"]}, "input[2]", "integer"),
        (EmbeddingRequest, {"input": [[1], "a"]}, "input[1]", "list"),
        (EmbeddingRequest, {"input": ["a", 1]}, "input[1]", "string"),
    ],
)
def test_the_limit_or_the_odd_item_is_named(model, body, param, words):
    with pytest.raises(ApiError) as caught:
        parse(model, body)
    assert caught.value.param == param and words in caught.value.message
