"""Ids equal the reference tokenizer's, whichever library makes them and whatever the cache holds."""

import itertools
import json
import random
from functools import cache

import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from tailrace_gateway.prompting import encoder, tokenizer
from tailrace_gateway.prompting.budget import Budget, TooLongForLoop
from tailrace_gateway.prompting.encoder import Encoder, TooManyTokens
from tailrace_gateway.prompting.tokenizer import Tokenizer
from tests.unit.prompting.vocabularies import FAMILIES, SPECIALS, random_text, trained

SAMPLE = "".join(SPECIALS) + "<mask><think>"
every_vocabulary = pytest.mark.parametrize(
    ("family", "awkward"), [(family, awkward) for family in FAMILIES for awkward in (False, True)]
)


@cache
def load(family, awkward=False):
    return Tokenizer(trained(family, awkward), SAMPLE), tokenizers.Tokenizer.from_str(
        trained(family, awkward)
    )


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reached a tokenizer."""
    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: texts.append(text) or encode(self, text))
    return texts


@every_vocabulary
def test_ids_equal_the_references_as_prompts_grow(family, awkward, monkeypatch):
    monkeypatch.setattr(encoder, "MIN_PIECE_CHARS", 13)
    monkeypatch.setattr(encoder, "_SCAN_CHARS", 40)
    ours, reference = load(family, awkward)
    cached, rng = Encoder(ours, 10_000, cache_bytes=20_000), random.Random(family)
    for _ in range(60):
        text = ""
        for _ in range(4):
            special = rng.random() < 0.5
            expected = reference.encode(text, add_special_tokens=special).ids
            assert cached.encode(text, special, None, Budget()).tolist() == expected, repr(text)
            text += random_text(rng, rng.randrange(30))
    assert 0 < cached.cache.entries.currsize <= 20_000


@every_vocabulary
def test_decoding_in_steps_equals_the_reference(family, awkward, monkeypatch):
    monkeypatch.setattr(tokenizer, "_DECODE_STEP", 3)
    ours, reference = load(family, awkward)
    rng = random.Random(family)
    for _ in range(50):
        for ids in (reference.encode(random_text(rng, 12)).ids, rng.choices(range(750), k=20)):
            assert ours.decode(ids, Budget()) == reference.decode(ids, skip_special_tokens=False), ids


def test_the_fast_library_is_used_where_it_agrees():
    pytest.importorskip("fastokens")
    assert {family for family in FAMILIES if not load(family)[0].is_fast} == {"mistral", "t5"}
    assert not load("llama2", awkward=True)[0].is_fast


def test_a_fast_library_that_disagrees_is_not_used(monkeypatch):
    fastokens = pytest.importorskip("fastokens")
    other = fastokens.Tokenizer.from_json_str(trained("smollm"))
    loader = type("Loader", (), {"from_json_str": lambda _: other})
    monkeypatch.setattr(fastokens, "Tokenizer", loader)
    assert not Tokenizer(trained("gpt2"), SAMPLE).is_fast


def test_no_cut_is_made_at_a_token_that_depends_on_its_neighbours():
    assert set(load("llama2")[0].cut_tokens) == {*SPECIALS, "<think>"}
    assert set(load("llama2", awkward=True)[0].cut_tokens) == {*SPECIALS, "<think>"} - {"</s>", "[INST]"}


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_truncation_and_padding_in_the_file_are_ignored(family):
    reference = tokenizers.Tokenizer.from_str(trained(family))
    expected = reference.encode("the quick brown fox " * 9, add_special_tokens=False).ids
    reference.enable_truncation(4)
    reference.enable_padding(length=500)
    assert json.loads(reference.to_str())["truncation"]
    assert Tokenizer(reference.to_str(), "").encode("the quick brown fox " * 9).tolist() == expected


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_lone_surrogate_is_a_replacement_character(family):
    ours, _ = load(family)
    assert ours.encode("a\ud800b") == ours.encode("a\ufffdb")


def test_a_next_turn_pays_only_for_itself_and_only_its_tenant_gains(encoded):
    cached = Encoder(load("smollm")[0], 100_000)
    history = "<|im_start|>" + "the quick fox " * 1000
    first = cached.encode(history + "<|im_end|>one", False, "alice", Budget())
    first[0] = 999
    encoded.clear()
    assert cached.encode(history + "<|im_end|>two", False, "alice", Budget())[0] != 999
    assert encoded == ["<|im_end|>two"]
    cached.encode(history + "<|im_end|>two", False, "bob", Budget())
    assert history in encoded


def test_long_text_is_not_tokenized_on_the_loop(encoded):
    with pytest.raises(TooLongForLoop):
        Encoder(load("smollm")[0], 100_000).encode("fox " * 5000, False, None, Budget(inline=True))
    assert not encoded


@pytest.mark.parametrize("unit", ["fox ", "fox <|im_end|>"])
def test_hopeless_text_is_refused_after_reading_little_of_it(unit, encoded):
    with pytest.raises(TooManyTokens):
        Encoder(load("smollm")[0], 1000).encode(unit * 1_000_000, False, None, Budget())
    assert sum(map(len, encoded)) < 100_000


@pytest.mark.parametrize("family", ["smollm", "gpt2", "own_pattern"])
def test_respelled_patterns_split_every_mixture_of_character_classes_alike(family):
    """Neighbouring characters merge here, so a missing or misplaced split changes the ids."""
    characters = ["a", "s", "'", ".", "1", " ", "\n", "½", "\u180e", "\U00011de0"]
    layout, alphabet = json.loads(trained(family)), sorted(ByteLevel.alphabet())
    merges = list(itertools.product(alphabet, "as'.1ĠĊÂáð"))
    tokens = alphabet + ["".join(pair) for pair in merges]
    layout["model"].update(vocab={token: n for n, token in enumerate(tokens)}, merges=merges)
    source = json.dumps(layout | {"added_tokens": [], "post_processor": None})
    ours, reference = Tokenizer(source, ""), tokenizers.Tokenizer.from_str(source)
    for text in map("".join, itertools.product(characters, repeat=4)):
        assert ours.encode(text).tolist() == reference.encode(text).ids, repr(text)
