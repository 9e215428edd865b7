"""API keys, their limits, and overload."""

import asyncio
import json

import pytest

from tailrace_gateway.http.middleware import PUBLIC
from tailrace_gateway.limits.keys import Keyring
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import topics_of
from tailrace_runtime.service.settings import GatewaySettings
from tests.harness import Stack, get, wait_for
from tests.harness.calls import CHAT, call, chat, endless, first_chunk, session
from tests.integration.api.helpers import http_client

KEYS = """\ufeff# Saved on Windows
ada = "sk-secret-ada"

[narrow]
key = "sk-secret-narrow"
max_concurrent_requests = 2

[thrifty]
key = "sk-secret-thrifty"
tokens_per_minute = 60
""".replace("\n", "\r\n")
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(broker, script_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "keys.toml").write_bytes(KEYS.encode())
    flags = ["--api-keys-file", folder / "keys.toml", "--api-key", "bob=sk-secret-bob", "sk-secret-bare=="]
    with Stack(broker, folder, "--log-level", "debug") as stack:
        stack.add_script_engine(script_model, "--max-queue", "12")
        stack.add_pipeline()
        stack.add_gateway(*flags, "--max-concurrent-requests", "8", "--allowed-origins", ORIGIN)
        yield stack.wait_ready()


@pytest.fixture(autouse=True)
def idle(request):
    yield
    if "guarded" in request.fixturenames:
        url = request.getfixturevalue("guarded").url
        wait_for(lambda: "tailrace_gateway_streams 0.0" in get(f"{url}/metrics")[1])


@pytest.mark.parametrize("key", [None, "sk-wrong", "ada", "bob=sk-secret-bob"])
async def test_a_request_needs_a_key(guarded, key):
    async with session(guarded.url, key) as client:
        status, body = await call(client, "POST", CHAT, chat())
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        status, body = await call(client, "POST", "/v1/messages", chat())
        assert (status, body["type"], body["error"]["type"]) == (401, "error", "authentication_error")
        assert (await call(client, "GET", "/v1/models"))[0] == 401
        assert (await call(client, "GET", "/ready"))[0] == 200
        _, document = await call(client, "GET", "/openapi.json")
        assert document["security"] == [{"bearer": []}, {"key": []}]
        assert document["paths"]["/ready"]["get"]["security"] == []


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"Authorization": "bearer sk-secret-ada"}, "ada"),
        ({"x-api-key": "sk-secret-bob"}, "bob"),
        ({"Authorization": "Bearer other", "x-api-key": "sk-secret-bare=="}, "key-"),
    ],
)
async def test_a_keys_name_reaches_the_metrics(guarded, headers, name):
    async with session(guarded.url) as client:
        _, answer = await call(client, "POST", CHAT, chat(), headers=headers)
    assert guarded.metrics_record(answer["id"])["key_name"].startswith(name)


async def test_one_key_cannot_touch_anothers_streams(guarded):
    async with session(guarded.url, "sk-secret-ada") as ada, session(guarded.url, "sk-secret-bob") as bob:
        async with ada.post(CHAT, json=endless(), headers={"Tailrace-Resumable": "true"}) as response:
            stream = f"/v1/streams/{(await first_chunk(response))['id']}"
        asked = {"model": "m", "input": "Hello.", "max_output_tokens": 16}
        response_id = (await call(ada, "POST", "/v1/responses", asked))[1]["id"]
        stored = f"/v1/responses/{response_id}"

        attempts = [("GET", stream), ("DELETE", stream), ("GET", stored), ("GET", f"{stored}?stream=true")]
        attempts += [("GET", f"{stored}/input_items"), ("POST", f"{stored}/cancel"), ("DELETE", stored)]
        assert [(await call(bob, *attempt))[0] for attempt in attempts] == [404] * len(attempts)
        status, body = await call(bob, "POST", "/v1/responses", asked | {"previous_response_id": response_id})
        assert status in (400, 404) and body["error"]["param"] == "previous_response_id"

        assert (await call(ada, "GET", stored))[1]["id"] == response_id
        assert (await call(ada, "DELETE", stream))[1]["status"] == "cancelled"


async def refused(client, body):
    async with client.post(CHAT, json=body) as response:
        assert response.status == 429
        return int(response.headers["Retry-After"]), (await response.json())["error"]["code"]


async def test_a_key_has_only_so_many_requests_at_once(guarded):
    async with (
        session(guarded.url, "sk-secret-narrow") as narrow,
        session(guarded.url, "sk-secret-ada") as ada,
    ):
        running = [await narrow.post(CHAT, json=endless()) for _ in range(2)]
        assert await refused(narrow, chat()) == (1, "rate_limit_exceeded")
        assert (await call(ada, "POST", CHAT, chat()))[0] == 200
        running[0].close()
        async with asyncio.timeout(30):
            while (await call(narrow, "POST", CHAT, chat()))[0] != 200:
                await asyncio.sleep(0.05)


async def test_a_key_has_only_so_many_tokens_a_minute(guarded):
    async with session(guarded.url, "sk-secret-thrifty") as client:
        assert (await call(client, "POST", CHAT, chat(text=None, max_tokens=200)))[0] == 200
        wait, code = await refused(client, chat())
    assert code == "rate_limit_exceeded" and 100 < wait < 200


async def test_no_open_route_and_no_other_key_shows_a_teams_name(guarded):
    async with session(guarded.url, "sk-secret-thrifty") as client:
        assert (await call(client, "POST", CHAT, chat(model="absent")))[0] == 404
    pages = [get(service.url + path)[1] for service in guarded.services for path in PUBLIC]
    async with session(guarded.url, "sk-secret-ada") as ada:
        for path in (*PUBLIC, "/console/cluster", "/console/usage"):
            pages.append(await (await ada.get(path)).text())
    assert not any("thrifty" in page for page in pages)
    assert 'tailrace_refusals_total{code="model_not_found",status="404"}' in get(f"{guarded.url}/metrics")[1]


async def test_a_full_gateway_refuses_and_still_cancels(guarded):
    async with session(guarded.url, "sk-secret-ada") as client:
        resumable = {"Tailrace-Resumable": "true"}
        running = [await client.post(CHAT, json=endless(), headers=resumable) for _ in range(8)]
        assert await refused(client, chat()) == (1, "overloaded")
        assert (await call(client, "GET", "/health"))[0] == 200
        for response in running:
            assert (await call(client, "DELETE", f"/v1/streams/{(await first_chunk(response))['id']}"))[
                0
            ] == 200


async def test_a_full_engine_refuses(guarded):
    async with session(guarded.url, "sk-secret-ada") as client, asyncio.timeout(30):
        # The engine's last beat may still count the streams of earlier tests.
        while (await client.post(CHAT, json=endless(n=10))).status != 200:
            await asyncio.sleep(0.05)
        assert await refused(client, chat(n=3)) == (1, "overloaded")


async def test_only_allowed_origins_may_call_from_a_browser(guarded):
    async with session(guarded.url) as client:
        for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
            async with client.options(CHAT, headers={"Origin": origin, **asking}) as response:
                assert response.headers.get("Access-Control-Allow-Origin") == allowed
            for key, status in (("sk-secret-ada", 200), ("sk-wrong", 401)):
                headers = {"Origin": origin, "x-api-key": key, "X-Request-Id": "mine"}
                async with client.post(CHAT, json=chat(stream=True), headers=headers) as response:
                    assert (response.status, response.headers.get("Access-Control-Allow-Origin")) == (
                        status,
                        allowed,
                    )
                    exposed = response.headers.get("Access-Control-Expose-Headers", "")
                    assert ("X-Request-Id" in exposed) == bool(allowed)


@pytest.mark.parametrize(("site", "status"), [("cross-site", 403), ("same-site", 403), ("same-origin", 200)])
def test_another_sites_page_cannot_use_a_gateway_without_keys(http, site, status):
    """A browser sends plain text without asking first, and only hides the answer from the page."""
    headers = {"Origin": ORIGIN, "Sec-Fetch-Site": site, "Content-Type": "text/plain"}
    answer = http.post(CHAT, content=json.dumps(chat()), headers=headers)
    assert (answer.status_code, "--allowed-origins" in answer.text) == (status, status == 403)


def test_an_allowed_page_can_use_a_gateway_without_keys(guarded):
    with guarded.add_gateway("--allowed-origins", ORIGIN).wait_ready() as gateway:
        headers = {"Origin": ORIGIN, "Sec-Fetch-Site": "cross-site"}
        assert http_client(gateway.url).post(CHAT, json=chat(), headers=headers).status_code == 200


async def test_no_key_is_written_to_kafka_or_a_log(guarded):
    async with session(guarded.url, "sk-secret-ada") as client:
        _, answer = await call(client, "POST", CHAT, chat(), headers={"Tailrace-Resumable": "true"})
    guarded.metrics_record(answer["id"])
    written = topics_of("gateway") + topics_of("pipeline")
    records = [record for topic in written for record in guarded.records(topic)]
    assert any(b'"key_name":"ada"' in record.value for record in records)
    assert not any(b"sk-secret" in record.value + (record.key or b"") for record in records)
    assert not any("sk-secret" in service.log for service in guarded.services)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no API key"),
        ("ada = sk-secret", "not TOML.*line 1"),
        ('[ada]\nkey = "sk-secret"\ntokens = 5', "ada.tokens"),
        ('[ada]\nkey = "sk-secret"\ncache_group = ""', "ada.cache_group"),
        ('ada = "sk-secret"\nbob = "sk-secret"', "'bob' is empty, or the same as another"),
    ],
)
def test_a_bad_keys_file_names_the_cause_and_no_key(tmp_path, text, complaint):
    (path := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(UserError, match=complaint) as caught:
        Keyring(GatewaySettings(api_keys_file=path))
    assert "sk-secret" not in str(caught.value)


def accepted(keyring, *keys):
    return list(filter(keyring.find, keys))


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (b'ann = "sk-ann"\nbob = ["sk-bob", "sk-b#b\\\\2"]\noops', ["sk-ann", "sk-bob", "sk-b#b\\2"]),
        (b'ann = "sk-ann"\noops', ["sk-ann"]),
        (b'ann = "sk-ann" # and not "sk-bob"\n# bob = "sk-bob"\noops', ["sk-ann"]),
        (b'ann = "sk-ann2"\nbob = ["old sk-bob", \'sk-b#b\\2\']\noops', ["sk-b#b\\2"]),
        (b'ann=sk-ann\nbob = "sk-bob', ["sk-ann", "sk-bob"]),
        ("ann = “sk-ann”".encode(), ["sk-ann"]),
        (b'# Zo\xeb\nann = "sk-ann"', ["sk-ann"]),
        ('ann = "sk-ann"\r\noops'.encode("utf-16"), ["sk-ann"]),
        (b'[ann]\nkey = ["sk-ann", "sk-new"]\nweight = "high"', ["sk-ann"]),
        (b'ann = "sk-ann"\ncat = "sk-ann"', ["sk-ann"]),
        (b'// ann = "sk-ann"\n ; bob = "sk-bob"', []),
        (b'# ann = "sk-ann"', []),
        (b"", []),
        (None, []),
    ],
)
def test_a_bad_keys_file_keeps_only_the_old_keys_that_are_still_in_it(tmp_path, content, kept):
    good = 'ann = "sk-ann"\nbob = ["sk-bob", \'sk-b#b\\2\']'
    keys = ["sk-flag", "sk-ann", "sk-bob", "sk-b#b\\2"]
    (path := tmp_path / "keys.toml").write_text(good)
    keyring = Keyring(GatewaySettings(api_keys_file=path, api_key=["flag=sk-flag"]))
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UserError):
        keyring.load()
    assert accepted(keyring, *keys, "sk-new", "") == ["sk-flag", *kept]
    assert keyring.lacks_key("ann") == ("sk-ann" not in kept)

    path.write_text(f"{good}\noops")
    with pytest.raises(UserError):
        keyring.load()
    assert accepted(keyring, *keys) == keys


def test_teams_share_a_cache_salt_only_within_a_group(tmp_path):
    groups = {"ann": "red", "bob": "red", "cat": "blue", "dan": "eve"}
    tables = [f'[{name}]\nkey = "sk-{name}"\ncache_group = "{group}"\n' for name, group in groups.items()]
    (path := tmp_path / "keys.toml").write_text("".join(['eve = "sk-eve"\nred = "sk-red"\n', *tables]))
    keyring = Keyring(GatewaySettings(api_keys_file=path))
    apart = ["ann", "cat", "dan", "eve", "red", None]
    client_salts = [None, "ann", "red", "eve"]
    salts = {keyring.cache_salt(name, salt) for name in apart for salt in client_salts}
    assert len(salts) == len(apart) * len(client_salts)
    assert all(keyring.cache_salt("ann", salt) == keyring.cache_salt("bob", salt) for salt in client_salts)

    path.write_text('bob = "sk-bob"\n' + tables[0])
    keyring.load()
    assert keyring.cache_salt("ann", None) != keyring.cache_salt("bob", None)


def test_named_keys_with_commas_between_them_are_a_mistake():
    with pytest.raises(UserError, match="commas between them") as caught:
        Keyring(GatewaySettings(api_key=["a=sk-1,b=sk-2"]))
    assert "sk-1" not in str(caught.value)


def test_a_key_may_have_a_comma_but_is_warned_of(caplog):
    keyring = Keyring(GatewaySettings(api_key=["a=sk-1,sk-2"]))
    assert keyring.find("sk-1,sk-2").team == "a"
    assert "counts as one key" in caplog.text and "sk-1" not in caplog.text
