"""Models with no tokenizer.json or no chat template serve chat with tools."""

import base64
import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tailrace_agents.model_files import load_card
from tailrace_gateway.prompting import Conversation, Prompter
from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tests.harness.programs import needs

needs("transformers", "mistral_common")

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides, é.", "parameters": SCHEMA}}
    for name in ("tide", "moon")
]
ARGUMENTS = {"port": 'Cóbh "quay"', "days": [1, 2], "exact": True, "depth": 1.5, "note": None, "at": {"h": 6}}
IDS = ("abcdefghi", "jklmnopqr")
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "High water?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Look it up.",
        "tool_calls": [
            {"id": IDS[0], "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}},
            {"id": IDS[1], "type": "function", "function": {"name": "moon", "arguments": {}}},
        ],
    },
    {"role": "tool", "tool_call_id": IDS[0], "name": "tide", "content": "06:10"},
    {"role": "tool", "tool_call_id": IDS[1], "name": "moon", "content": "Full"},
    {"role": "assistant", "content": "At dawn.", "reasoning_content": "Got it."},
    {"role": "user", "content": "Thanks."},
]
CONVERSATIONS = [HISTORY[1:2], HISTORY[:4], HISTORY[:7], HISTORY[1:7], HISTORY]
# Han first and a class with an intersection, as Kimi's pattern has them.
KIMI_LIKE = r"""
import base64
import tiktoken
from transformers import PreTrainedTokenizer

class WrappingTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        ranks = {base64.b64decode(word): int(rank) for word, rank in map(str.split, open(vocab_file))}
        marks = ["[BOS]", "[EOS]", "<|reserved|>", "<|tool_call_begin|>"]
        self.marks = {mark: number for number, mark in enumerate(marks, len(ranks))}
        pattern = r"[\p{Han}]+| ?[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"
        self.model = tiktoken.Encoding("x", pat_str=pattern, mergeable_ranks=ranks, special_tokens=self.marks)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.marks)

    def _convert_token_to_id(self, token):
        return self.marks.get(token)

    def encode(self, text, **_):
        return self.model.encode(text, allowed_special="all")
"""


def card(folder, **options):
    return load_card(EngineSettings(model=str(folder), **options))


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


async def prompt_of(model, messages, tools=(), **variables):
    prompter = Prompter(model)
    tokens = (await prompter.chat(Conversation(messages, list(tools), variables), None)).tokens
    return tokens.tolist(), await prompter.decode(tokens)


async def test_tekken_gives_the_ids_of_mistrals_own_library(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    shutil.copy(package("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    (tmp_path / "params.json").write_text('{"vocab_size": 131072, "max_position_embeddings": 4096}')
    model, theirs = card(tmp_path), MistralTokenizer.from_file(tmp_path / "tekken.json")
    assert (model.eos_token_ids, model.max_model_len, model.tool_parser[:7]) == ([2], 4096, "mistral")
    plain = theirs.instruct_tokenizer.tokenizer.encode("High 潮", bos=True, eos=False)
    assert Tokenizer.from_str(model.tokenizer_json).encode("High 潮").ids == plain

    messages = [
        {key: value for key, value in one.items() if key != "reasoning_content"} for one in HISTORY[1:7]
    ]
    request = ChatCompletionRequest.from_openai(json.loads(json.dumps(messages)), tools=TOOLS)
    assert (await prompt_of(model, messages, TOOLS))[0] == theirs.encode_chat_completion(request).tokens


def test_a_tokenizer_in_python_that_wraps_tiktoken(tmp_path):
    words = [
        *(bytes([byte]) for byte in range(256)),
        b"ti",
        b"de",
        b"tide",
        b" tide",
        b"12",
        "潮".encode()[:2],
    ]
    lines = (f"{base64.b64encode(word).decode()} {rank}\n" for rank, word in enumerate(words))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "wrapping.py").write_text(KIMI_LIKE)
    added = {262: ("[BOS]", True), 263: ("[EOS]", True), 265: ("<|tool_call_begin|>", False)}
    config = {
        "auto_map": {"AutoTokenizer": ["wrapping.WrappingTokenizer", None]},
        "added_tokens_decoder": {
            key: {"content": text, "special": special} for key, (text, special) in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="needs --trust-remote-code"):
        card(tmp_path)
    model = card(tmp_path, trust_remote_code=True)
    tokenizer = Tokenizer.from_str(model.tokenizer_json)
    ids = tokenizer.encode("a tide12<|tool_call_begin|>[EOS]").ids
    assert (ids, model.eos_token_ids) == ([97, 259, 260, 265, 263], [263])
    assert tokenizer.decode(ids) == "a tide12<|tool_call_begin|>"


@pytest.fixture
def card_for(script_model, tmp_path):
    def make(architecture, **options):
        shutil.copy(script_model / "tokenizer.json", tmp_path)
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        return card(tmp_path, **options)

    return make


@pytest.mark.parametrize(
    ("architecture", "name", "switches"),
    [
        ("DeepseekV32ForCausalLM", "deepseek_v32", [{}, {"thinking": True}, {"enable_thinking": True}]),
        (
            "DeepseekV4ForCausalLM",
            "deepseek_v4",
            [{}, {"thinking": False}, *({"reasoning_effort": level} for level in ("none", "low", "max"))],
        ),
    ],
)
async def test_deepseeks_prompts_are_vllms(card_for, script_model, architecture, name, switches):
    needs("vllm")
    from transformers import AutoTokenizer

    module = importlib.import_module(f"vllm.tokenizers.{name}")
    theirs = getattr(module, f"get_{name}_tokenizer")(AutoTokenizer.from_pretrained(script_model))
    model = card_for(architecture)
    assert (model.tool_parser, model.reasoning_parser[:8]) == (name, "deepseek")
    prompter = Prompter(model)
    for messages in CONVERSATIONS:
        renamed = [message | {"reasoning": message.get("reasoning_content")} for message in messages]
        for tools in ([], TOOLS):
            for switch in switches:
                ours = await prompter.chat(Conversation(messages, tools, switch), None)
                expected = theirs.apply_chat_template(renamed, tools, tokenize=False, **switch)
                assert await prompter.decode(ours.tokens) == expected
                assert ours.starts_in_reasoning == expected.endswith("<think>")


async def test_kimi_k3s_prompts_are_those_of_llama_cpps_template(card_for, shared):
    theirs = ChatTemplate((shared / "templates/kimi_k3.jinja").read_text(), {})
    model = card_for("KimiK3ForConditionalGeneration")
    assert (model.tool_parser, model.reasoning_parser) == ("kimi_k3", "kimi_k3")
    prompter = Prompter(model)
    for messages in CONVERSATIONS:
        for switch in ({}, {"thinking": False}, {"thinking_effort": "low"}):
            ours = await prompter.chat(Conversation(messages, TOOLS, switch), None)
            assert await prompter.decode(ours.tokens) == theirs.render(messages, TOOLS, True, **switch)


def test_the_tokenizer_mode_names_a_template_and_hf_names_the_detected_parser(card_for):
    assert card_for("Other", tokenizer_mode="deepseek_v4", tool_call_parser="hf").tool_parser == "deepseek_v4"
    with pytest.raises(UserError, match="no format that Tailrace knows"):
        card_for("Other", tool_call_parser="hf")


async def test_the_operators_template_defaults_yield_to_a_request(script_model):
    prompter = Prompter(card(script_model, default_chat_template_kwargs={"enable_thinking": False}))

    async def thinks(**fields):
        prompt = await prompter.chat(Conversation(HISTORY[1:2], **fields), None)
        return not (await prompter.decode(prompt.tokens)).endswith("</think>\n\n")

    assert not await thinks()
    assert await thinks(reasoning_effort="high")
    assert await thinks(template_kwargs={"enable_thinking": True})
