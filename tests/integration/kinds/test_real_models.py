"""Real models through the whole stack, beside transformers and PEFT called directly, all in float32."""

import functools
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.harness import Stack, get, wait_for
from tests.harness.models import SMALL_MODEL
from tests.harness.ports import free_port
from tests.harness.processes import Service
from tests.harness.programs import needs
from tests.integration.api.helpers import anthropic_client, http_client, openai_client
from tests.integration.engines import cpu_vllm
from tests.integration.kinds.samples import (
    CLASSIFIER,
    DOCUMENTS,
    EMBEDDER,
    MULTI_LABEL_CLASSIFIER,
    QUERY,
    RERANKER,
    SEER,
    asking,
    chat_image,
    circle,
    data_url,
    make_adapter,
    messages_image,
)

pytestmark = pytest.mark.timeout(cpu_vllm.START_SECONDS)
needs("torch", "transformers", "peft")
slow = pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="starts a server; set SLOW_TESTS=1")
every_engine = pytest.mark.parametrize(
    "engine", ["transformers", "vllm", pytest.param("upstream", marks=slow)]
)
WHOLE_IMAGES = {"do_image_splitting": False}
COLOUR = "What colour is the circle? Answer in one word."
OPENING = "Once upon a time, a miller"
# Longer than one chunk of a prefill, on either engine.
STORY = "The miller opens the gate at dawn, and shuts it when the last sack is full. " * 16


@pytest.fixture(scope="module")
def served(broker, tmp_path_factory):
    with Stack(broker, tmp_path_factory.mktemp("real-kinds"), "--lanes", 2) as stack:
        stack.add_pipeline(), stack.add_gateway()
        with http_client(stack.url) as stack.http, openai_client(stack.url) as stack.openai:
            yield stack


@pytest.fixture
def serve(served):
    """Starts an engine for one test. It has the name of its back end, and answers to `either`."""
    processes = []

    def start(engine, model, *flags):
        flags = [*flags, "--dtype", cpu_vllm.DTYPE, "--max-num-seqs", 4]
        if engine != "transformers":
            needs("vllm")
            # An encoder cannot read a text in chunks.
            flags += [*cpu_vllm.FLAGS, "--max-num-batched-tokens", 128 if model == SMALL_MODEL else 512]
        if engine == "upstream":
            processes.append(server := vllm_serve(served.folder, model, flags))
            server.wait_until(lambda: get(f"{server.url}/health")[0] == 200, "vLLM", cpu_vllm.START_SECONDS)
            flags = ["--upstream-url", server.url]
        names = ["--served-model-name", name(engine, model), "either"]
        processes.append(
            served.add_engine("--engine", engine, "--model", model, *names, *flags, env=cpu_vllm.ENVIRONMENT)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def vllm_serve(folder, model, flags):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", port] + ["--enable-lora"] * ("--lora-modules" in flags)
    return Service(command, folder / "vllm-serve.log", port, cpu_vllm.ENVIRONMENT)


def name(engine, model):
    return f"{engine}/{model}"


def ready(served, engine, model):
    served.wait_ready(cpu_vllm.START_SECONDS)
    wait_for(lambda: name(engine, model) in served.http.get("/v1/models").text, "the model to be listed")
    return name(engine, model)


@functools.cache
def reference(model, auto_class):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    weights = getattr(transformers, auto_class).from_pretrained(model, dtype=cpu_vllm.DTYPE)
    return transformers.AutoTokenizer.from_pretrained(model), weights


@every_engine
def test_embeddings(served, serve, engine):
    serve(engine, EMBEDDER)
    tokenizer, model = reference(EMBEDDER, "AutoModel")
    texts = [*DOCUMENTS, QUERY, "", "Ünïcode 水", "water " * 254]
    answer = served.openai.embeddings.create(
        model=ready(served, engine, EMBEDDER), input=texts, encoding_format="float"
    )
    for text, item in zip(texts, answer.data, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert item.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=0.001)


@every_engine
def test_scores(served, serve, engine):
    serve(engine, RERANKER)
    tokenizer, model = reference(RERANKER, "AutoModelForSequenceClassification")
    expected = [model(**tokenizer(QUERY, text, return_tensors="pt")).logits.item() for text in DOCUMENTS]
    body = {"model": ready(served, engine, RERANKER), "query": QUERY, "documents": DOCUMENTS}
    ranked = served.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    assert ranked[0]["index"] == 1
    assert {one["index"]: one["relevance_score"] for one in ranked} == pytest.approx(
        dict(enumerate(expected)), abs=0.001
    )


@every_engine
def test_classes_and_moderation(served, serve, engine):
    from transformers import pipeline

    # vLLM cannot load DistilBERT. So one model has a softmax, and the other a sigmoid.
    source = CLASSIFIER if engine == "transformers" else MULTI_LABEL_CLASSIFIER
    serve(engine, source)
    tokenizer, model = reference(source, "AutoModelForSequenceClassification")
    classify = pipeline("text-classification", model=model, tokenizer=tokenizer, top_k=None, device="cpu")
    texts = ["What a lovely mill!", "You are a stupid, worthless idiot.", ""]
    expected = [{one["label"]: one["score"] for one in found} for found in classify(texts)]
    body = {"model": ready(served, engine, source), "input": texts}

    classes = served.http.post("/classify", json=body).raise_for_status().json()["data"]
    results = served.openai.moderations.create(**body).to_dict()["results"]
    labels = list(model.config.id2label.values())
    for scores, item, result in zip(expected, classes, results, strict=True):
        assert item["label"] == max(scores, key=scores.get)
        assert dict(zip(labels, item["probs"], strict=True)) == pytest.approx(scores, abs=0.001)
        assert {label: result["category_scores"][label] for label in labels} == pytest.approx(
            scores, abs=0.001
        )
    assert [result["flagged"] for result in results] == [False, True, False]

    raw = served.http.post("/classify", json=body | {"input": texts[1], "use_activation": False}).json()
    logits = model(**tokenizer(texts[1], return_tensors="pt")).logits[0]
    assert raw["data"][0]["probs"] == pytest.approx(logits.tolist(), abs=0.001)
    late_insult = f"{texts[0]} " * 103 + f"{texts[1]} " * 40
    assert served.openai.moderations.create(model=body["model"], input=late_insult).results[0].flagged


@every_engine
def test_prompt_logprobs_and_adapters(served, serve, engine, tmp_path):
    """In one test, since an engine takes long to start."""
    folders = {f"{engine}.tuned-{seed}": make_adapter(tmp_path / str(seed), seed) for seed in (1, 2)}
    serve(
        engine,
        SMALL_MODEL,
        "--max-model-len",
        512,
        "--lora-modules",
        *(f"{a}={b}" for a, b in folders.items()),
    )
    story, logprobs = story_logprobs()
    expected = {
        adapter: greedy_text(folder)
        for adapter, folder in {**folders, name(engine, SMALL_MODEL): None}.items()
    }
    assert len(set(expected.values())) == 3

    def complete(model, **fields):
        body = {"model": model, "temperature": 0, **fields}
        return served.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]

    scored = complete(
        ready(served, engine, SMALL_MODEL),
        prompt=STORY,
        max_tokens=0,
        echo=True,
        logprobs=1,
        prompt_logprobs=1,
    )
    own = [logprobs[place, token].item() for place, token in enumerate(story[1:])]
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(own, abs=0.001)
    row = scored["prompt_logprobs"][1]
    assert (row[str(story[1])]["rank"], row[str(logprobs[0].argmax().item())]["rank"]) == (
        (logprobs[0] >= own[0]).sum(),
        1,
    )

    with ThreadPoolExecutor(3) as pool:
        texts = pool.map(lambda model: complete(model, prompt=OPENING, max_tokens=12)["text"], expected)
    assert list(texts) == list(expected.values())


def story_logprobs():
    tokenizer, model = reference(SMALL_MODEL, "AutoModelForCausalLM")
    ids = tokenizer(STORY, return_tensors="pt")["input_ids"]
    return ids[0].tolist(), model(ids).logits[0].log_softmax(-1)


def greedy_text(adapter):
    from peft import PeftModel

    tokenizer, base = reference(SMALL_MODEL, "AutoModelForCausalLM")
    model, prompt = (
        PeftModel.from_pretrained(base, adapter) if adapter else base,
        tokenizer(OPENING, return_tensors="pt"),
    )
    output = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    if adapter:
        model.unload()
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_images_on_both_engines_and_through_a_kill(served, serve):
    from huggingface_hub import snapshot_download
    from transformers import AutoProcessor

    # As a folder, so that both engines and the reference have the same revision.
    seer = snapshot_download(SEER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    flags = ["--max-model-len", 512, "--mm-processor-kwargs", json.dumps(WHOLE_IMAGES)]
    vllm_flags = ["--limit-mm-per-prompt", '{"image": 1}', "--skip-mm-profiling"]
    engines = [serve("transformers", seer, *flags), serve("vllm", seer, *flags, *vllm_flags)]
    processor, red, blue = AutoProcessor.from_pretrained(seer), circle("red"), circle("blue")
    text = processor.apply_chat_template(asking({"type": "image"}, COLOUR), add_generation_prompt=True)
    length = len(processor(text=text, images=[Image.open(io.BytesIO(red))], **WHOLE_IMAGES)["input_ids"][0])

    for engine in ("transformers", "vllm"):
        answers = ask_each_api(served, ready(served, engine, seer), red, blue, red)
        for colour, (said, tokens) in zip(("red", "blue", "red"), answers, strict=True):
            assert colour in said.lower() and tokens == length, answers

    request = {
        "model": "either",
        "messages": asking(chat_image(data_url(blue)), "Describe the picture."),
        "temperature": 0,
    }
    request |= {"max_tokens": 24, "extra_body": {"min_tokens": 24}}
    undisturbed = served.openai.chat.completions.create(**request).choices[0].message.content
    stream = served.openai.chat.completions.create(**request, stream=True)
    chunks = [next(stream) for _ in range(3)]
    (first,) = [one for one in engines if "tailrace_engine_choices 1" in get(f"{one.url}/metrics")[1]]
    first.kill()
    chunks += stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == undisturbed
    assert served.metrics_record(chunks[0].id)["attempts"] == 2


def ask_each_api(served, model, for_chat, for_responses, for_messages):
    """Shows each API its image, and returns each one's text and count of the prompt's tokens."""
    chat = served.openai.chat.completions.create(
        model=model, messages=asking(chat_image(data_url(for_chat)), COLOUR), max_tokens=4, temperature=0
    )
    parts = [
        {"type": "input_image", "image_url": data_url(for_responses)},
        {"type": "input_text", "text": COLOUR},
    ]
    response = served.openai.responses.create(
        model=model, input=asking(*parts), max_output_tokens=4, temperature=0
    )
    message = anthropic_client(served.url).messages.create(
        model=model,
        messages=asking(messages_image(for_messages), COLOUR),
        max_tokens=4,
        extra_body={"temperature": 0},
    )
    return [
        (chat.choices[0].message.content, chat.usage.prompt_tokens),
        (response.output_text, response.usage.input_tokens),
        (message.content[0].text, message.usage.input_tokens + message.usage.cache_read_input_tokens),
    ]
