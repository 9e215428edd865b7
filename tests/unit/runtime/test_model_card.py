"""A card's hash decides where streams may move, so it must outlast upgrades."""

from tailrace_schemas.records.model_card import ModelCard

FIELDS = {
    "tokenizer_json": "{}",
    "eos_token_ids": [2],
    "vocab_size": 9,
    "max_model_len": 64,
    "tool_parser": "hermes",
}
# What the first release makes of them.
HASH = "112ed08f925334c467c2126c9ce578a9"


class LaterCard(ModelCard):
    image_token: int | None = None


def test_the_hash_is_that_of_the_first_release():
    assert ModelCard(**FIELDS).content_hash() == HASH


def test_a_later_field_counts_only_where_it_is_set():
    assert LaterCard(**FIELDS).content_hash() == HASH
    assert LaterCard(**FIELDS, image_token=None).content_hash() == HASH
    assert LaterCard(**FIELDS, image_token=7).content_hash() != HASH
