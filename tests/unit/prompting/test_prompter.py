"""The prompter as the APIs use it."""

import random
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import Conversation, Prompter, budget
from tailrace_gateway.prompting.tokenizer import Tokenizer
from tailrace_schemas.records.model_card import ModelCard
from tests.unit.prompting.samples import CHATML, WEATHER, call, calling, result, say
from tests.unit.prompting.vocabularies import random_text, trained

HELLO = [say("user", "Hello")]


def make(templates=None, trusting=False, **fields):
    defaults = {
        "tokenizer_json": trained("smollm"),
        "eos_token_ids": [2],
        "vocab_size": 800,
        "max_model_len": 4096,
    }
    templates = {"default": CHATML} if templates is None else templates
    return Prompter(ModelCard(chat_templates=templates, **defaults | fields), trust_special_tokens=trusting)


@cache
def smollm():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    source = Path(path).read_text(encoding="utf-8")
    return make(trusting=True, tokenizer_json=source, max_model_len=1 << 20), tokenizers.Tokenizer.from_str(
        source
    )


async def text_of(prompter, conversation):
    return await prompter.decode((await prompter.chat(conversation, None)).tokens)


async def test_a_real_vocabulary_gives_the_references_ids_turn_after_turn():
    prompter, reference = smollm()
    rng, messages, text = random.Random(0), [], ""
    for turn in range(24):
        role, content = ("user", "assistant")[turn % 2], random_text(rng, rng.choice([3, 100, 1000])) + "."
        messages.append(say(role, content))
        text += f"<|im_start|>{role}\n{content}<|im_end|>\n"
        prompt = await prompter.chat(Conversation(messages, add_generation_prompt=False), "alice")
        if turn % 8 == 7:
            assert prompt.tokens.tolist() == reference.encode(text).ids
    assert await prompter.decode(prompt.tokens) == reference.decode(prompt.tokens.tolist(), False)
    assert prompter.token_strings([1, 260, 10**6]) == ["<|im_start|>", "Ġthe", ""]


async def test_a_million_tokens_fit():
    prompter, reference = smollm()
    tokens = await prompter.text(" the" * 1_000_000, False, None)
    assert tokens.count(reference.token_to_id("Ġthe")) == len(tokens) == 1_000_000


async def test_only_long_work_leaves_the_loop(monkeypatch):
    prompter, threads, encode = make(), [], Tokenizer.encode
    monkeypatch.setattr(budget, "INLINE_SECONDS", 60)
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *args: threads.append(threading.get_ident()) or encode(*args)
    )
    await prompter.text("fox " * 100, False, None)
    await prompter.text("fox " * 10_000, False, None)
    assert [thread == threading.get_ident() for thread in threads] == [True, False]


async def test_a_render_that_moves_to_a_thread_gives_the_same_prompt(monkeypatch):
    conversation = Conversation(
        [*HELLO, calling(call("a", "{}"), call("b", "{}")), result("a", "ok")], [WEATHER]
    )
    inline = await make().chat(conversation, None)
    monkeypatch.setattr(budget, "INLINE_SECONDS", 0)
    assert await make().chat(conversation, None) == inline
    assert inline.earlier_calls == 2


async def test_the_tool_template_is_used_only_with_tools():
    prompter = make({"default": "plain", "tool_use": "{{ tools | tojson }}"})
    assert await text_of(prompter, Conversation(HELLO)) == "plain"
    assert "get_weather" in await text_of(prompter, Conversation(HELLO, [WEATHER]))


async def test_special_tokens_are_added_only_on_request():
    prompter = make({"default": "{{ bos_token }}fox"}, special_tokens={"bos_token": "<s>"})
    assert await text_of(prompter, Conversation(HELLO)) == "<s>fox"
    assert await text_of(prompter, Conversation(HELLO, add_special_tokens=True)) == "<s><s>fox</s>"


async def test_the_prompt_tells_whether_reasoning_is_open():
    source = CHATML + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    prompter = make({"default": source}, reasoning_parser="qwen3")
    prompts = [
        await prompter.chat(Conversation(HELLO, thinking=thinking), None) for thinking in (True, False)
    ]
    assert [(p.starts_in_reasoning, p.may_reason) for p in prompts] == [(True, True), (False, False)]


async def test_lone_surrogates_are_replaced_wherever_they_stand():
    messages = [
        say("user", "a\ud800"),
        calling(call("\udc00", '{"b": "\\ud801"}')),
        result("\udc00", "c\udfff"),
    ]
    assert (await text_of(make(), Conversation(messages))).count("\ufffd") == 3


@pytest.mark.parametrize(
    ("templates", "conversation", "param", "reason"),
    [
        ({}, Conversation(HELLO), "model", "no chat template"),
        ({"default": "{% if"}, Conversation(HELLO), "model", "invalid"),
        ({"default": "{{ raise_exception('Never') }}"}, Conversation(HELLO, [WEATHER]), "messages", "Never"),
        (None, Conversation(HELLO, template_kwargs={"messages": []}), "chat_template_kwargs", "messages"),
        (None, Conversation(HELLO, documents=[{"text": "x"}]), "documents", "does not show"),
        (
            None,
            Conversation([calling()], continue_final_message=True),
            "continue_final_message",
            "no content",
        ),
        (None, Conversation([say("user", "1 " * 2_000_000)]), "messages", "maximum context length is 4096"),
    ],
)
async def test_bad_input_is_a_bad_request(templates, conversation, param, reason):
    with pytest.raises(ApiError, match=reason) as caught:
        await make(templates).chat(conversation, None)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize("token_id", [-1, 2**32, 2**70])
async def test_an_impossible_token_id_is_a_bad_request(token_id):
    with pytest.raises(ApiError, match="outside the vocabulary"):
        await make().decode([token_id])


def test_neither_torch_nor_transformers_is_imported():
    code = "import sys, tailrace_gateway.prompting; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
