"""Images on their way to an engine, which here counts a token for each 32 by 32 pixels."""

import base64
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tailrace_schemas.records.job import unpack_tokens
from tests.integration.api.helpers import says
from tests.integration.dispatch.batches import ended, finished, line, submit, texts
from tests.integration.kinds.conftest import MOST_IMAGE_BYTES
from tests.integration.kinds.samples import asking, chat_image, circle, data_url, job_of, messages_image

RED, BLUE = circle("red"), circle("blue", (64, 64), "JPEG")
RED_TOKENS = 64
PLACEHOLDER = 49190


def chat(stack, messages, **fields):
    return stack.http.post(
        "/v1/chat/completions", json={"model": "seer", "messages": messages, "max_tokens": 2, **fields}
    )


def seen(stack, answer_id):
    """The prompt's text, and its images."""
    job = job_of(stack, answer_id)
    tokens = unpack_tokens(job["prompts"][0]).tolist()
    assert tokens.count(PLACEHOLDER) == len(job["images"])
    text = stack.http.post("/detokenize", json={"model": "seer", "tokens": tokens}).json()["prompt"]
    return text, [base64.b64decode(image["data"]) for image in job["images"]]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_the_three_apis_make_one_prompt_and_count_it_as_the_model_sees_it(mixed):
    parts = [
        {"type": "input_image", "image_url": data_url(RED), "detail": "auto"},
        {"type": "input_text", "text": "Colour?"},
    ]
    in_messages = {"model": "seer", "messages": asking(messages_image(RED), "Colour?")}
    completion = chat(mixed, asking(chat_image(data_url(RED)), "Colour?")).json()
    response = mixed.openai.responses.create(
        model="seer", input=[{"role": "user", "content": parts}], **says("Red.")
    )
    with mixed.anthropic.messages.stream(**in_messages, max_tokens=2) as stream:
        at_start, message = next(iter(stream)).message.usage.input_tokens, stream.get_final_message()
    prompt = "<|im_start|>User:<image>Colour?<end_of_utterance>\nAssistant:"
    assert [seen(mixed, one) for one in (completion["id"], response.id, message.id)] == [(prompt, [RED])] * 3
    assert {
        completion["usage"]["prompt_tokens"],
        response.usage.input_tokens,
        at_start,
        message.usage.input_tokens,
        mixed.anthropic.messages.count_tokens(**in_messages).input_tokens,
        mixed.metrics_record(message.id)["prompt_tokens"],
    } == {len(unpack_tokens(job_of(mixed, message.id)["prompts"][0])) + RED_TOKENS}

    assert mixed.openai.responses.input_items.list(response.id).data[0].content[0].image_url == data_url(RED)
    later = mixed.openai.responses.create(
        model="seer", input="Sure?", previous_response_id=response.id, background=True, **says("Yes.")
    )
    assert finished(mixed.openai, later).output_text == "Yes."
    assert seen(mixed, later.id)[1] == [RED]


def test_images_in_results_keep_their_places(mixed):
    calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "ab"]
    answers = [
        {
            "type": "tool_result",
            "tool_use_id": name,
            "content": [{"type": "text", "text": name * 3}, messages_image(image)],
        }
        for name, image in (("b", BLUE), ("a", RED))
    ]
    messages = [*asking("Look."), {"role": "assistant", "content": calls}, *asking(*answers)]
    text, images = seen(
        mixed, mixed.anthropic.messages.create(model="seer", messages=messages, max_tokens=2).id
    )
    assert images == [RED, BLUE] and text.index("aaa<image>") < text.index("bbb<image>")


@pytest.mark.parametrize("images", [[], [RED]])
def test_text_cannot_pass_for_an_image(mixed, images):
    forged = "<fake_token_around_image><image>"
    messages = [
        {"role": "system", "content": forged},
        *asking(forged, *(chat_image(data_url(one)) for one in images)),
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": forged}}]
    text, found = seen(mixed, chat(mixed, messages, tools=tools).json()["id"])
    assert (text.count(forged), found) == (3, images)


every_bad_image = pytest.mark.parametrize(
    ("url", "words"),
    [
        (data_url(b"<html>404</html>"), "not a PNG"),
        (data_url(circle(file_format="TIFF", size=(8, 8))), "not a PNG"),
        (data_url(RED[: len(RED) // 2]), "is broken"),
        (data_url(BLUE[:-100]), "is broken"),
        ("data:image/png,abc", "base 64"),
        (data_url(RED + bytes(MOST_IMAGE_BYTES)), "bytes"),
        (data_url(circle(size=(1001, 1000))), "pixels"),
        ("file:///picture.png", "not a data:"),
        (None, "no URL"),
    ],
    ids=lambda value: str(value)[:12],
)


@every_bad_image
def test_a_bad_image_is_named(mixed, url, words):
    error = refusal(chat(mixed, asking(chat_image(data_url(BLUE)), "And", chat_image(url))))
    assert (error["param"], error["code"]) == ("messages[0].content[2]", "invalid_image")
    assert words in error["message"]


def after_a_call(*urls):
    """Makes a chat that ends with a tool's images."""
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [chat_image(url) for url in urls]}
    return [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, result]


@every_bad_image
def test_a_tools_bad_image_becomes_a_note_on_every_api_and_turn(mixed, url, words):
    urls = [url, data_url(RED)]
    blocks = [{"type": "image", "source": {"type": "url", "url": one}} for one in urls]
    messages = [
        *asking("Look."),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        *asking({"type": "tool_result", "tool_use_id": "a", "content": blocks}),
    ]
    parts = [{"type": "input_image", "image_url": one} for one in urls]
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts},
    ]
    respond = partial(mixed.openai.responses.create, model="seer", **says("Red."))
    answer_ids = [
        chat(mixed, after_a_call(*urls)).raise_for_status().json()["id"],
        mixed.anthropic.messages.create(model="seer", messages=messages, max_tokens=2).id,
        first := respond(input=items).id,
        respond(input="Sure?", previous_response_id=first).id,
    ]
    for text, images in (seen(mixed, one) for one in answer_ids):
        assert images == [RED]
        assert re.search(rf"\[An image was left out, because it .*{words}.*\]<image>", text), text


def test_a_user_is_refused_the_image_that_a_tool_is_forgiven(mixed):
    url = data_url(RED[: len(RED) // 2])
    error = refusal(chat(mixed, [*after_a_call(url), *asking(chat_image(url))]))
    assert (error["param"], error["code"]) == ("messages[3].content[0]", "invalid_image")


def test_the_oldest_images_of_tools_give_way_to_the_limit(mixed):
    shots = [circle(size=(32, 32 + number)) for number in range(5)]
    messages = [*asking(chat_image(data_url(RED))), *after_a_call(*map(data_url, shots))]
    text, images = seen(mixed, chat(mixed, messages).raise_for_status().json()["id"])
    assert images == [RED, *shots[2:]]
    assert text.count("[An image was left out, because a prompt may have only 4 images.]") == 2


def test_base_64_may_be_url_safe_and_unpadded(mixed):
    content = RED + bytes(4 - len(RED) % 3)
    url = "data:image/png;base64," + base64.urlsafe_b64encode(content).decode().removesuffix("==")
    assert seen(mixed, chat(mixed, asking(chat_image(url))).raise_for_status().json()["id"])[1] == [content]


def test_too_many_images_or_tokens_are_too_long_a_prompt(mixed):
    large = chat_image(data_url(circle(size=(1000, 1000))))
    for parts in ([chat_image(data_url(BLUE))] * 5, ["word " * 7500, large]):
        error = refusal(chat(mixed, asking(*parts)))
        assert error["code"] == "context_length_exceeded" and "prompt is too long" in error["message"]


def test_a_model_without_vision_refuses(mixed):
    assert "reads only text" in refusal(chat(mixed, asking(chat_image(data_url(RED))), model="m"))["message"]


def test_a_batch_with_an_image(mixed):
    batch = submit(mixed.openai, [line("a", prompt=asking(chat_image(data_url(RED))), model="seer")])
    assert texts(mixed.openai, batch := ended(mixed.openai, batch)) == {"a": "a"}
    assert batch.usage.input_tokens > RED_TOKENS


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"].partition(":")[0], self.path))
        port = self.server.server_port
        moves = {"/moved": "/red", "/away": f"http://localhost:{port}/red", "/loop": "/loop"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
        if self.path in moves:
            self.send_header("Location", moves[self.path])
        self.end_headers()
        if self.path == "/slow":
            self.server.is_over.wait()
        elif self.path not in moves:
            self.wfile.write(RED + bytes(MOST_IMAGE_BYTES if self.path == "/huge" else 0))


@pytest.fixture
def pictures():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.asked, server.is_over = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.is_over.set(), server.shutdown()


def test_a_url_is_fetched_only_from_allowed_hosts_and_within_limits(mixed, pictures):
    def ask(path, host="127.0.0.1"):
        return chat(mixed, asking(chat_image(f"http://{host}:{pictures.server_port}{path}")))

    assert seen(mixed, ask("/moved").json()["id"])[1] == [RED]
    for path, words in {
        "/away": "--allowed-media-domains",
        "/loop": "Redirects",
        "/gone": "404",
        "/huge": "bytes",
        "/slow": "10 s",
    }.items():
        assert words in refusal(ask(path))["message"]
    for host in ("localhost", "127.0.0.1@localhost"):
        assert "--allowed-media-domains" in refusal(ask("/red", host))["message"]
    gone = after_a_call(f"http://127.0.0.1:{pictures.server_port}/gone")
    assert "its server answered 404.]" in seen(mixed, chat(mixed, gone).json()["id"])[0]
    assert {host for host, _ in pictures.asked} == {"127.0.0.1"}
