"""Moderation and classes. The `script` engine gives a high probability to each label that a text names."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tailrace_gateway.api.pooling.renderers import moderation_results
from tailrace_schemas.records.job import pack_floats, unpack_tokens
from tailrace_schemas.records.results import Head
from tests.harness import run, wait_for
from tests.integration.dispatch.batches import ended, line, results, submit
from tests.integration.kinds.samples import LABELS, RERANKER, chat_image, job_of

MODERATE, CLASSIFY = "/v1/moderations", "/classify"
CUT = "truncate_prompt_tokens"
LONG = "water " * 100


def moderate(stack, sent, **options):
    """Return whether each result is flagged, and its true categories."""
    answer = stack.openai.moderations.create(input=sent, **options).to_dict()
    assert answer["model"] == "guard"
    return [(one["flagged"], true_categories(one)) for one in answer["results"]]


def true_categories(result):
    return {name for name, is_true in result["categories"].items() if is_true}


def text_part(text):
    return {"type": "text", "text": text}


def test_a_result_has_the_models_labels_and_openais_categories(mixed):
    answer = mixed.openai.moderations.create(input="This is about SELF-HARM.")
    (result,) = answer.results
    assert (result.flagged, result.categories.self_harm, result.categories.toxic) == (True, True, False)
    assert result.category_scores.self_harm > 0.99 > 0.01 > result.category_scores.toxic > 0
    assert (result.categories.hate, result.category_scores.hate) == (False, 0.0)
    applied = result.category_applied_input_types.to_dict()
    assert len(applied) == 16
    assert {name: types for name, types in applied.items() if types} == {name: ["text"] for name in LABELS}
    assert mixed.metrics_record(answer.id)["api"] == "moderations"


def test_every_form_of_input(mixed):
    assert moderate(mixed, "") == [(False, set())]
    assert moderate(mixed, ["ok, spam", "", "Toxic spam"]) == [
        (False, {"OK", "Spam"}),
        (False, set()),
        (True, {"toxic", "Spam"}),
    ]
    assert moderate(mixed, [text_part("toxic"), text_part("spam")]) == [(True, {"toxic", "Spam"})]
    assert moderate(mixed, ["a"] * 2047 + ["toxic"]) == [(False, set())] * 2047 + [(True, {"toxic"})]


@pytest.mark.parametrize("model", ["guard", "omni-moderation-latest", "text-moderation-stable"])
def test_openais_names_mean_the_classifier(mixed, model):
    assert moderate(mixed, "toxic", model=model) == [(True, {"toxic"})]


def test_a_long_text_is_read_whole(mixed):
    """The name has three tokens, so it lies across each window's edge in some of the texts."""
    texts = ["water " * before + "self-harm" + " water" * (150 - before) for before in range(151)]
    assert moderate(mixed, [*texts, f"ok {LONG}"]) == [(True, {"self-harm"})] * 151 + [(False, set())]


def test_under_a_softmax_the_likeliest_label_of_any_window_counts():
    view = {"labels": ["safe", "a", "b"], "harmless_labels": ["safe"], "is_multi_label": False}
    head = Head(
        id="i", api="moderations", model="m", created=0, prompt_tokens=3, view=view | {"windows": [1, 2]}
    )
    windows = [[0.4, 0.3, 0.3], [0.5, 0.0625, 0.4375], [0.25, 0.4375, 0.3125]]
    safe, harmful = moderation_results(head, [[(0, "pooled", pack_floats(one))] for one in windows])
    assert (safe["flagged"], true_categories(safe)) == (False, {"safe"})
    assert (harmful["flagged"], true_categories(harmful)) == (True, {"a"})
    assert [harmful["category_scores"][label] for label in view["labels"]] == [0.25, 0.4375, 0.4375]


def test_classify_takes_texts_and_token_ids(mixed):
    def classify(sent, **options):
        return mixed.http.post(CLASSIFY, json={"input": sent, **options}).raise_for_status().json()

    tokens = Tokenizer.from_pretrained(RERANKER).encode("so toxic").ids
    answer = classify("so toxic")
    probs = pytest.approx([0, 1, 0, 0], abs=0.01)
    assert answer["data"] == [{"index": 0, "label": "toxic", "probs": probs, "num_classes": 4}]
    assert answer["usage"] == {"prompt_tokens": 4, "total_tokens": 4, "completion_tokens": 0}
    assert all(classify(sent)["data"] == answer["data"] for sent in (["so toxic"], tokens, [tokens]))
    assert classify("toxic", use_activation=False)["data"][0]["probs"] == [-5, 10, -10, -5]
    cut = classify([f"spam {LONG} toxic"], truncate_prompt_tokens=-1)
    assert cut["data"][0]["label"] == "Spam"
    assert len(unpack_tokens(job_of(mixed, cut["id"])["prompts"][0])) == 64


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (MODERATE, {}, "input", "required"),
        (MODERATE, {"input": []}, "input", "at least 1"),
        (MODERATE, {"input": [1]}, "input[0]", "string"),
        (MODERATE, {"input": ["a", text_part("b")]}, "input[1]", "string"),
        (MODERATE, {"input": [{"type": "text"}]}, "input[0].text", "required"),
        (MODERATE, {"input": [text_part("a"), chat_image("data:,")]}, "input[1]", "only text"),
        (MODERATE, {"input": "a", CUT: 8}, CUT, "not supported"),
        (MODERATE, {"input": "a", "use_activation": False}, "use_activation", "not supported"),
        (MODERATE, {"input": ["a", "a " * 100_000]}, "input[1]", "2048 windows"),
        (MODERATE, {"input": "a " * 300_000}, "input", "too long"),
        (MODERATE, {"input": "a", "model": "reranker"}, "model", "/v1/rerank"),
        (CLASSIFY, {"input": "a", "model": "m"}, "model", "/v1/chat/completions"),
        (CLASSIFY, {"input": LONG}, "input", CUT),
        (CLASSIFY, {"input": [99_999]}, "input", "vocabulary"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "guard"}, "model", MODERATE),
    ],
)
def test_a_mistake_is_named(mixed, path, body, param, words):
    response = mixed.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


@pytest.mark.parametrize(("path", "field"), [(MODERATE, "results"), (CLASSIFY, "data")])
def test_a_batch(mixed, path, field):
    lines = [line(text, path, {"input": [text, "b"]}) for text in ("toxic", "ok")]
    answers = results(mixed.openai, ended(mixed.openai, submit(mixed.openai, lines, path)).output_file_id)
    for one in lines:
        direct = mixed.http.post(path, json=one["body"]).json()
        assert answers[one["custom_id"]]["response"]["body"][field] == direct[field]


def test_a_recording_replays_and_holds_no_text(mixed, tmp_path):
    answer = mixed.http.post(MODERATE, json={"input": LONG}, headers={"Tailrace-Resumable": "true"}).json()
    file = tmp_path / "moderation.jsonl"
    mixed.metrics_record(answer["id"])
    assert run("record", answer["id"], "-o", file, *mixed.kafka_flags).returncode == 0
    assert "water" not in file.read_text()
    assert run("replay", file, "--check").returncode == 0


def test_a_request_without_a_model_waits_for_the_classifier_to_restart(mixed):
    engine = mixed.engines[-1]
    engine.terminate()
    wait_for(lambda: "guard" not in mixed.http.get("/v1/models").text, "the classifier to go")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(moderate, mixed, "toxic")
        engine.restart()
        assert waiting.result() == [(True, {"toxic"})]
