"""From token ids: detokenizing against the tokenizer library, special tokens, and stop tokens."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tailrace_pipeline.text import TokenMachine, Vocabulary
from tailrace_schemas.records.job import Parsing, Tool
from tests.unit.text.support import calls_of, parsing, run

SPECIAL = ["</s>", "<pad>", "[TOOL_CALLS]", "[ARGS]", "<|channel|>", "<|message|>", "<|call|>", "<|start|>"]
WORDS = ["▁", "▁▁", "▁the", "a▁b", "é", "##ing", "end</w>", ".", "'s", "a", "▁水"]
SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "llama": decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    "gemma": decoders.Sequence(SENTENCEPIECE),
    "metaspace": decoders.Metaspace(),
    "metaspace_never": decoders.Metaspace(prepend_scheme="never"),
    "metaspace_with_bytes": decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
    "wordpiece": decoders.WordPiece(),
    "bpe": decoders.BPEDecoder(),
    "none": None,
}


def make(pieces, decoder):
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<é added>"), AddedToken("é!")])
    return tokenizer


BYTES = make(sorted(pre_tokenizers.ByteLevel.alphabet()), decoders.ByteLevel())
BYTES.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
VOCABULARY = Vocabulary(BYTES.to_str(), [BYTES.token_to_id("</s>"), BYTES.token_to_id("<|call|>")])


def feed(text, options, finish="stop"):
    machine = TokenMachine(VOCABULARY, options, "seed")
    return {**run(machine, BYTES.encode(text).ids, finish), "reasoning_tokens": machine.reasoning_tokens}


def assert_decodes_alike(tokenizer, vocabulary, ids):
    part = Vocabulary.from_subset(json.loads(json.dumps(vocabulary.subset(ids))))
    for skip in (True, False):
        expected = tokenizer.decode(ids, skip_special_tokens=skip)
        for table in (vocabulary, part):
            machine = TokenMachine(table, Parsing(skip_special_tokens=skip, ignore_eos=True), "")
            assert run(machine, ids)["content"] == expected, ids


def test_any_byte_level_tokens_decode_as_the_library_does():
    rng = random.Random(1)
    for _ in range(300):
        ids = rng.choices(range(BYTES.get_vocab_size() + 2), k=8)
        ids[4:4] = BYTES.encode(rng.choice(["🧭", "水", "<pad>é!"])).ids
        assert_decodes_alike(BYTES, VOCABULARY, ids)


@pytest.mark.parametrize("name", DECODERS)
def test_other_decoders_decode_as_the_library_does(name):
    tokenizer = make([*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS], DECODERS[name])
    vocabulary, rng = Vocabulary(tokenizer.to_str(), []), random.Random(name)
    units = [[number] for number in range(256, tokenizer.get_vocab_size() + 1)]
    units += [list(character.encode()) for character in " \né水🧭"]
    for _ in range(100):
        cut_character = rng.choice([[], [256, 0xF0, 0x9F]])
        ids = [number for unit in rng.choices(units, k=6) for number in unit] + cut_character
        assert_decodes_alike(tokenizer, vocabulary, ids)


def test_a_unigram_vocabulary_and_ids_outside_it():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), ("▁a", -1.0)], 0))
    tokenizer.decoder = decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer.to_str(), [])
    assert [vocabulary.token_bytes(number) for number in (1, 2, -1, 2**40)] == [b" a", b"", b"", b""]


@pytest.mark.parametrize("subset", [{}, {"v": 2}, {**VOCABULARY.subset([1]), "pieces": {"9999999999": "a"}}])
def test_a_damaged_subset_is_refused(subset):
    with pytest.raises(ValueError):
        Vocabulary.from_subset(subset)


def test_a_split_character_is_held_until_it_is_whole():
    machine = TokenMachine(VOCABULARY, Parsing(), "")
    *start, last = BYTES.encode("🧭").ids
    assert [machine.feed(token) for token in start] == [[], [], []]
    assert (machine.held(), machine.why_holding()) == ("\\xf0\\x9f\\xa7", "part of a character")
    assert machine.feed(last) == "🧭"


def test_parsers_see_special_tokens_and_clients_do_not():
    text = 'a<pad>[TOOL_CALLS] b [TOOL_CALLS]note[ARGS]{"text": "<pad>"}</s>'
    hidden = feed(text, parsing("mistral"))
    assert (hidden["content"], calls_of(hidden)) == ("a b ", [("note", {"text": "<pad>"})])
    assert feed(text, parsing("mistral", skip_special_tokens=False))["content"] == "a<pad>[TOOL_CALLS] b "
    assert feed(text, parsing("mistral", tools=[]))["content"] == 'a b note{"text": ""}'


def test_an_end_token_closes_a_message_wherever_it_stands():
    call = "<|channel|>commentary to=functions.ping<|message|>{}<|call|>"
    result = feed(f"{call}<|start|>assistant{call}", parsing("openai", skip_special_tokens=False))
    assert (result["content"], calls_of(result), result["stop"]) == ("", [("ping", {})] * 2, None)


def test_end_of_sequence_is_ordinary_where_it_is_ignored():
    assert feed("a</s>", Parsing(skip_special_tokens=False))["content"] == "a"
    assert feed("a</s>b", Parsing(skip_special_tokens=False, ignore_eos=True))["content"] == "a</s>b"


def test_a_stop_token_ends_the_turn_unseen():
    stop = BYTES.token_to_id("!")
    feed("!", Parsing())
    result = feed("a<tool!b", parsing("hermes", stop_token_ids=[stop]), "length")
    assert (result["content"], result["stop"], result["finish_reason"]) == ("a<tool", stop, "stop")


@pytest.mark.parametrize(("min_tokens", "content"), [(2, "a"), (3, "aXYb"), (5, "aXYb"), (6, "aXYbXYc")])
def test_min_tokens_holds_stop_strings_off(min_tokens, content):
    assert feed("aXYbXYc", Parsing(stop=["XY"], min_tokens=min_tokens))["content"] == content


def test_reasoning_tokens_include_the_closer():
    for _ in range(2):
        result = feed("abc\n</think>\n\nanswer</s>", parsing(None, "qwen3", starts_in_reasoning=True))
        assert result["reasoning_tokens"] == len("abc\n</think>")


def test_a_real_models_tokens():
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    vocabulary = Vocabulary(tokenizer.to_str(), [tokenizer.token_to_id("<|im_end|>")])
    assert_decodes_alike(
        tokenizer, vocabulary, random.Random(1).sample(range(tokenizer.get_vocab_size()), 5000)
    )
    results = []
    for line in Path(__file__).with_name("generations.jsonl").read_text(encoding="utf-8").splitlines():
        ids = json.loads(line)["output_token_ids"]
        assert_decodes_alike(tokenizer, vocabulary, ids)
        options = parsing("hermes", "qwen3", tools=[Tool(name="get_weather")])
        results.append(run(TokenMachine(vocabulary, options, ""), ids))
    assert results[-1]["reasoning"] == "You can use the following tools to get the weather in Paris."
    assert (results[-1]["content"], calls_of(results[-1])) == ("", [("get_weather", {"city": "Paris"})])


@pytest.mark.parametrize("parser", [None, "mistral"])
def test_a_stop_string_matches_a_hidden_special_token(parser):
    def seen(text, stop, **fields):
        result = feed(text, parsing(parser, stop=[stop], **fields))
        return result["content"], result["stop"]

    assert seen("a<pad>b", "<pad>") == ("a", "<pad>")
    assert seen("a\n<pad>user", "\n<pad>user") == ("a", "\n<pad>user")
    assert seen("a\n<pad>user", "\n<pad>user", include_stop_str_in_output=True) == ("a\nuser", "\n<pad>user")
    assert seen("a\n<pad>usual<pad>", "<pad>user") == ("a\nusual", None)
    assert seen("a<pad>b", "pad") == ("ab", None)
    assert seen("xa<pad>b", "ab") == ("x", "ab")
