"""Embeddings, reranking and scores, whose numbers `test_real_models.py` checks."""

import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import openai
import pytest
from tokenizers import Tokenizer

from tailrace_schemas.records.job import unpack_tokens
from tests.harness import get, run, wait_for
from tests.integration.dispatch.batches import ended, jsonl, line, results, submit
from tests.integration.dispatch.test_submissions import ask
from tests.integration.kinds.samples import DOCUMENTS, QUERY, RERANKER, job_of

CLS, SEP = 101, 102
LONG = "water " * 600
CUT = "truncate_prompt_tokens"


def vectors(answer):
    return [item.embedding for item in answer.data]


def test_models_are_told_apart(mixed):
    found = {
        one["id"]: (one["task"], one["input_modalities"], one["parent"])
        for one in mixed.http.get("/v1/models").json()["data"]
    }
    assert found == {
        "m": ("generate", ["text"], None),
        "tuned": ("generate", ["text"], "m"),
        "seer": ("generate", ["text", "image"], None),
        "embedder": ("embed", ["text"], None),
        "reranker": ("score", ["text"], None),
        "guard": ("classify", ["text"], None),
    }


def test_every_form_of_input_and_output_gives_the_same_vector(mixed):
    create = mixed.openai.embeddings.create
    tokens = mixed.http.post("/tokenize", json={"model": "embedder", "prompt": QUERY}).json()["tokens"]
    answer = create(model="embedder", input=QUERY, encoding_format="float")
    (vector,) = vectors(answer)
    assert (len(vector), answer.usage.prompt_tokens, tokens[0], tokens[-1]) == (384, len(tokens), CLS, SEP)
    for sent in ([QUERY], tokens, [tokens]):
        assert vectors(create(model="embedder", input=sent, encoding_format="float", dimensions=384)) == [
            vector
        ]
    record = mixed.metrics_record(answer.id)
    assert (record["api"], record["prompt_tokens"], record["completion_tokens"]) == (
        "embeddings",
        len(tokens),
        0,
    )

    # By default this SDK asks for base 64, which its own strict check does not know.
    lenient = openai.OpenAI(base_url=f"{mixed.url}/v1", api_key="none")
    many = vectors(lenient.embeddings.create(model="embedder", input=[*map(str, range(2047)), QUERY]))
    assert (len(set(map(tuple, many))), many[-1]) == (2048, vector)


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, "input", "no tokens"),
        ("/v1/embeddings", {"input": [[1], [99_999]]}, "input[1]", "vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "dimensions", "384"),
        ("/v1/embeddings", {"input": "a", "model": "m"}, "model", "/v1/chat/completions"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "model", "/v1/rerank"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "model", "/v1/embeddings"),
        ("/v1/embeddings", {"input": "a", CUT: 2}, CUT, "at least 3"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], CUT: 4}, CUT, "at least 5"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "queries", "one for each"),
    ],
)
def test_a_mistake_is_named(mixed, path, body, param, words):
    response = mixed.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


def test_truncation_keeps_the_special_tokens_and_the_query(mixed):
    body = {"input": f"first {LONG} last", "truncate_prompt_tokens": -1}
    kept = {}
    for side in ("left", "right"):
        answer = mixed.http.post("/v1/embeddings", json=body | {"truncation_side": side}).json()
        kept[side] = unpack_tokens(job_of(mixed, answer["id"])["prompts"][0])
        assert (len(kept[side]), kept[side][0], kept[side][-1]) == (256, CLS, SEP)
    assert kept["left"][1] == kept["right"][-2] != kept["right"][1]

    body = {"query": "weir", "documents": [LONG], "truncate_prompt_tokens": 8}
    job = job_of(mixed, mixed.http.post("/rerank", json=body).json()["id"])
    assert (job["pooling"]["pairs"], job["pooling"]["document_starts"]) == (
        [["weir", "water water water water"]],
        [3],
    )


def prompts_of(stack, answer_id):
    return [unpack_tokens(packed).tolist() for packed in job_of(stack, answer_id)["prompts"]]


@pytest.mark.parametrize("path", ["/v2/rerank", "/score"])
@pytest.mark.parametrize(
    ("query_words", "options"),
    [
        (1, {}),
        (300, {}),
        (508, {CUT: -1}),
        (700, {"max_tokens_per_doc": 4096}),
        (12, {CUT: 16}),
        (12, {CUT: 15, "truncation_side": "left"}),
    ],
)
def test_a_long_pair_is_cut_as_transformers_cuts_it(mixed, path, query_words, options):
    def text(words):
        return " ".join(str(number % 100) for number in range(words))

    query, documents = text(query_words), [text(words) for words in (1, 6, 7, 12, 13, 300, 1000)]
    body = {"query": query, "queries": query, "documents": documents, **options}
    answer = mixed.http.post(path, json=body).raise_for_status().json()
    reference = Tokenizer.from_pretrained(RERANKER)
    most = options[CUT] if options.get(CUT, -1) > 0 else 512
    reference.enable_truncation(most, direction=options.get("truncation_side", "right"))
    assert prompts_of(mixed, answer["id"]) == [reference.encode(query, one).ids for one in documents]


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_coheres_client_may_send_a_whole_book(mixed, client):
    ranked = client(api_key="none", base_url=mixed.url).rerank(
        model="reranker", query="weir", documents=["a b " * 140_000, "x"]
    )
    assert sorted(one.index for one in ranked.results) == [0, 1]
    assert job_of(mixed, ranked.id)["pooling"]["pairs"] == [["weir", ("a b " * 254).strip()], ["weir", "x"]]


def test_every_shape_of_reranking_and_scoring_agrees(mixed):
    bodies = [{"queries": QUERY, "documents": DOCUMENTS}, {"text_1": [QUERY] * 3, "text_2": DOCUMENTS}]
    scores, same = [
        [item["score"] for item in mixed.http.post(path, json=body).json()["data"]]
        for path, body in zip(("/v1/score", "/score"), bodies, strict=True)
    ]
    assert scores == same and len(set(scores)) == 3
    best = sorted(enumerate(scores), key=lambda pair: -pair[1])[:2]
    for client in (cohere.Client, cohere.ClientV2):
        ranked = client(api_key="none", base_url=mixed.url).rerank(
            model="reranker", query=QUERY, documents=DOCUMENTS, top_n=2
        )
        assert [(one.index, one.relevance_score) for one in ranked.results] == best
    as_jina = {"query": QUERY, "documents": [{"text": text} for text in DOCUMENTS], "top_n": 1}
    (first,) = mixed.http.post("/v1/rerank", json=as_jina).json()["results"]
    assert first["document"] == {"text": DOCUMENTS[best[0][0]]}
    assert "document" not in mixed.http.post("/v1/rerank", json=as_jina | {"return_documents": False}).text


def test_a_batch_of_embeddings(mixed):
    lines = [line(text, "/v1/embeddings", {"model": "embedder", "input": [text, "b"]}) for text in DOCUMENTS]
    batch = ended(mixed.openai, submit(mixed.openai, lines, "/v1/embeddings"))
    answers = results(mixed.openai, batch.output_file_id)
    for one in lines:
        direct = mixed.http.post("/v1/embeddings", json=one["body"]).json()
        assert answers[one["custom_id"]]["response"]["body"]["data"] == direct["data"]


@pytest.mark.parametrize(
    ("urls", "field"),
    [(["/score", "/v1/score", None], "data"), (["/v2/rerank", "/rerank", "/v1/rerank"], "results")],
)
def test_queued_work_may_use_any_path_of_a_route(mixed, tmp_path, urls, field):
    body = {"model": "reranker", "query": QUERY, "queries": QUERY, "documents": DOCUMENTS}
    lines = [line(str(url), url, body) for url in urls]
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    command = run("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--url", mixed.url)
    assert command.returncode == 0, command.stderr
    answers = (tmp_path / "out.jsonl").read_bytes().splitlines()
    answers += [record.value for record in ask(mixed, lines[:2])]
    expected = mixed.http.post(urls[0], json=body).json()[field]
    assert [json.loads(one)["response"]["body"][field] for one in answers] == [expected] * 5


def test_a_recording_replays_and_holds_no_document(mixed, tmp_path):
    answer = mixed.http.post(
        "/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS}, headers={"Tailrace-Resumable": "true"}
    ).json()
    file = tmp_path / "rerank.jsonl"
    mixed.metrics_record(answer["id"])
    assert run("record", answer["id"], "-o", file, *mixed.kafka_flags).returncode == 0
    assert "Berlin" not in file.read_text()
    assert run("replay", file, "--check").returncode == 0
    replayed = json.loads(run("replay", file, "--json").stdout)["choices"]
    assert all(replayed[one["index"]]["pooled"] == [one["relevance_score"]] for one in answer["results"])


def test_embeddings_outlive_their_engine_and_their_worker(mixed):
    body = {"model": "embedder", "input": DOCUMENTS}
    engine = mixed.engines[1]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            mixed.http.post, "/v1/embeddings", json=body | {"engine_options": {"step_ms": 2000}}
        )
        wait_for(lambda: "tailrace_engine_choices 3" in get(f"{engine.url}/metrics")[1], "the inputs")
        engine.restart(), mixed.pipelines[0].restart()
        answer = slow.result().json()
    assert answer["data"] == mixed.http.post("/v1/embeddings", json=body).json()["data"]
    assert mixed.metrics_record(answer["id"])["attempts"] == 2
