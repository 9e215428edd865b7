"""A key's limits over several gateways, and a keys file that changes."""

import signal

import httpx
import pytest

from tests.harness import Stack, get, wait_for
from tests.harness.calls import CHAT, chat, endless
from tests.harness.waiting import TIMEOUT
from tests.integration.api.helpers import unique


@pytest.fixture(scope="module")
def pair(broker, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "keys.toml").write_text('first = "sk-first"')
    with Stack(broker, folder) as stack:
        stack.add_script_engine(script_model), stack.add_pipeline()
        for _ in range(2):
            stack.add_gateway("--api-keys-file", folder / "keys.toml", "--shared-limits")
        yield stack.wait_ready()


def client(gateway, key):
    return httpx.Client(base_url=gateway.url, headers={"x-api-key": key}, timeout=TIMEOUT, trust_env=False)


def status(gateway, key):
    with client(gateway, key) as http:
        return http.get("/v1/models").status_code


@pytest.fixture
def new_key(pair):
    """Puts a key with these limits into the file, and returns its clients on both gateways."""

    def add(limits):
        key = unique()
        (pair.folder / "keys.toml").write_text(f'[{key}]\nkey = "{key}"\n{limits}')
        wait_for(lambda: all(status(gateway, key) == 200 for gateway in pair.gateways), "the new key")
        return [client(gateway, key) for gateway in pair.gateways]

    return add


def usage(http):
    return http.get("/console/usage").json()


def test_requests_per_minute_count_on_every_gateway_and_show_in_the_headers(new_key):
    here, there = new_key("requests_per_minute = 2\ntokens_per_minute = 9000")
    headers = here.post(CHAT, json=chat()).headers
    assert headers["x-ratelimit-limit-requests"] == headers["anthropic-ratelimit-requests-limit"] == "2"
    assert (
        headers["x-ratelimit-remaining-requests"] == headers["anthropic-ratelimit-requests-remaining"] == "1"
    )
    with here.stream("POST", "/v1/messages", json=chat(stream=True, max_tokens=9)) as streamed:
        assert streamed.headers["anthropic-ratelimit-tokens-limit"] == "9000"
    wait_for(lambda: usage(there)["requests"] == 2, "the other gateway to hear")
    refused = there.post(CHAT, json=chat())
    assert (refused.status_code, refused.headers["x-ratelimit-remaining-requests"]) == (429, "0")
    assert 1 <= int(refused.headers["retry-after"]) <= 30


def test_output_is_charged_while_it_is_made(new_key):
    here, there = new_key("tokens_per_minute = 60")
    with here.stream("POST", CHAT, json=chat(text=None, step_ms=10, max_tokens=8000, stream=True)):
        wait_for(lambda: usage(there)["tokens"] > 120, "the output to be charged")
        assert usage(there)["running"] == 1
        assert "60 tokens per minute" in there.post(CHAT, json=chat()).json()["error"]["message"]


def test_running_requests_count_on_every_gateway(new_key):
    here, there = new_key("max_concurrent_requests = 1")
    with here.stream("POST", CHAT, json=endless()):
        wait_for(lambda: there.post(CHAT, json=chat()).status_code == 429, "a refusal")
    wait_for(lambda: there.post(CHAT, json=chat()).status_code == 200, "room")


def test_a_key_sees_only_its_models(new_key):
    http, _ = new_key('models = ["other"]')
    assert http.get("/v1/models").json()["data"] == []
    assert http.get("/v1/models/m").status_code == 404
    for path in (CHAT, "/tokenize"):
        assert http.post(path, json=chat()).status_code == 404
    assert http.post(CHAT, json=chat(model=None)).status_code >= 400


def test_a_key_is_replaced_with_no_gap_and_a_bad_file_adds_none(pair):
    gateway, file = pair.gateways[0], pair.folder / "keys.toml"
    file.write_bytes(b'\xef\xbb\xbf[ann]\r\nkey = ["sk-old", "sk-new"]\r\n')
    wait_for(lambda: status(gateway, "sk-old") == status(gateway, "sk-new") == 200, "both keys")
    with client(gateway, "sk-old") as http, http.stream("POST", CHAT, json=endless()) as running:
        file.write_text('ann = "sk-new"')
        wait_for(lambda: status(gateway, "sk-old") == 401, "the old key to go")
        assert next(running.iter_lines()).startswith("data: ")

    file.write_text('[ann]\nkey = ["sk-new", "sk-other"]\nweight = "high"')
    wait_for(lambda: "ann.weight" in gateway.log, "the reason")
    assert "tailrace_bad_keys_file 1.0" in get(f"{gateway.url}/metrics")[1]
    assert (status(gateway, "sk-new"), status(gateway, "sk-other")) == (200, 401)

    gateway.signal(signal.SIGHUP)
    gateway.wait_until(lambda: gateway.log.count("ann.weight") == 2, "the file to be read again")
    assert "sk-" not in gateway.log

    file.unlink()
    wait_for(lambda: status(gateway, "sk-new") == 401, "the keys of a deleted file to go")
    assert status(gateway, "") == 401
    file.write_text('ann = "sk-new"')
    wait_for(lambda: status(gateway, "sk-new") == 200, "the key to be back")
    assert "tailrace_bad_keys_file 0.0" in get(f"{gateway.url}/metrics")[1]
