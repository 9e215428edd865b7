"""SASL OAUTHBEARER on a real broker, with tokens from an endpoint that the test runs."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote_plus, urlsplit

import pytest

from tailrace_runtime.kafka.oauth import NoToken, token_provider
from tailrace_runtime.service.settings import KafkaSettings
from tests.harness import Stack, run, wait_for
from tests.system.faults.audit import assert_unharmed
from tests.system.faults.clients import Clients
from tests.system.faults.scripts import make_scripts

SECRET = "s3cret: with/odd+characters"


def unsigned_jwt(user, seconds):
    claims = {"sub": user, "iat": time.time() - 60, "exp": time.time() + seconds}
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims)]
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


class TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        basic = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        user, secret = map(unquote_plus, basic.split(":"))
        self.server.asked.append((user, form))
        good = secret == SECRET and form["grant_type"] == ["client_credentials"]
        token = unsigned_jwt(user, -5 if user == "expired" else self.server.seconds)
        self.send_response(503 if self.server.down else 200 if good else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"access_token": token, "expires_in": self.server.seconds}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        server.asked, server.seconds, server.down = [], 6, False
        server.url = f"http://127.0.0.1:{server.server_port}/token"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def login(broker, endpoint, user):
    return broker.login("admin") | {
        "TAILRACE_KAFKA_SASL_MECHANISM": "OAUTHBEARER",
        "TAILRACE_KAFKA_USERNAME": None,
        "TAILRACE_KAFKA_PASSWORD": None,
        "TAILRACE_KAFKA_OAUTH_TOKEN_URL": endpoint.url,
        "TAILRACE_KAFKA_OAUTH_CLIENT_ID": user,
        "TAILRACE_KAFKA_OAUTH_CLIENT_SECRET": SECRET,
        "TAILRACE_KAFKA_OAUTH_SCOPE": "kafka",
        "TAILRACE_KAFKA_OAUTH_EXTENSION": "logicalCluster=lkc-1 identityPoolId=pool-2",
        "NO_PROXY": "127.0.0.1",
    }


def test_streams_outlive_tokens_and_sessions(secured, endpoint, script_model, tmp_path):
    created = run(
        "topics", "--create", "--prefix", "oauth", "--lanes", 1, env=login(secured, endpoint, "admin")
    )
    assert created.returncode == 0, created.stderr
    with Stack(secured.sasl, tmp_path, prefix="oauth") as stack, Clients(stack) as clients:
        stack.add_script_engine(script_model, env=login(secured, endpoint, "engine"))
        stack.add_pipeline(env=login(secured, endpoint, "pipeline"))
        stack.add_gateway(env=login(secured, endpoint, "gateway"))
        stack.wait_ready()
        clients.keep_busy(make_scripts(tokens=30))
        endpoint.asked.clear()
        began = time.monotonic()
        wait_for(lambda: time.monotonic() - began > endpoint.seconds, "the first tokens to expire")
        clients.wait_flowing()
        assert {user for user, _ in endpoint.asked} == {"engine", "pipeline", "gateway"}
        assert all(form["scope"] == ["kafka"] for _, form in endpoint.asked)
        clients.stack = Stack(secured, tmp_path, prefix="oauth")
        clients.stack.gateways = stack.gateways
        assert_unharmed(clients)
    for service in stack.services:
        assert "s3cret" not in service.log and "eyJ" not in service.log


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"TAILRACE_KAFKA_OAUTH_CLIENT_SECRET": "wrong"}, "answered 401"),
        ({"TAILRACE_KAFKA_OAUTH_CLIENT_ID": "expired"}, "refused the login's token"),
        ({"TAILRACE_KAFKA_OAUTH_TOKEN_URL": None}, "OAUTHBEARER needs"),
    ],
    ids=["secret", "token", "options"],
)
def test_a_failed_login_gets_one_sentence(secured, endpoint, change, sentence):
    result = run("topics", "--create", env=login(secured, endpoint, "admin") | change)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert sentence in result.stderr


async def test_a_token_is_kept_and_outlasts_a_short_outage_of_its_endpoint(endpoint, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    now = [0]
    monkeypatch.setattr("tailrace_runtime.kafka.oauth.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    provider = token_provider(
        KafkaSettings(
            kafka_oauth_token_url=endpoint.url, kafka_oauth_client_id="a", kafka_oauth_client_secret=SECRET
        )
    )
    first = await provider.token()
    assert (await provider.token(), len(endpoint.asked)) == (first, 1)
    now[0], endpoint.down = 4, True
    assert (await provider.token(), len(endpoint.asked)) == (first, 2)
    now[0] = 7
    with pytest.raises(NoToken, match="answered 503"):
        await provider.token()
    endpoint.down = False
    assert await provider.token() != first


async def test_the_token_for_msk_is_a_request_signed_for_its_region(monkeypatch):
    """No broker here can check it."""
    credentials = {"ACCESS_KEY_ID": "AKIDEXAMPLE", "SECRET_ACCESS_KEY": "x", "EC2_METADATA_DISABLED": "true"}
    for name, value in credentials.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    token = await token_provider(KafkaSettings(kafka_aws_region="eu-west-1")).token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].split("/")[::2] == ["AKIDEXAMPLE", "eu-west-1", "aws4_request"]
