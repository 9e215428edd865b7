"""Logging in with an issuer's tokens."""

import contextlib
import hashlib
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from tests.harness import Stack
from tests.harness.waiting import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.teams.issuer import Issuer
from tests.integration.teams.support import completion, get, start_batch, start_site

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def issuer():
    with contextlib.closing(Issuer()) as started:
        yield started


@pytest.fixture(scope="module")
def sso(broker, script_model, issuer, tmp_path_factory):
    """The team `search` has no key, and the dispatcher has no flag for the issuer."""
    with Stack(broker, tmp_path_factory.mktemp("sso"), "--lanes", 1) as stack:
        start_site(stack, script_model, *issuer.flags).admin.projects.create(name="search")
        yield stack


def status(site, token):
    return get(site.url, "/v1/models", token).status_code


def test_a_token_is_a_key_and_its_subject_is_the_user(sso, issuer):
    with openai_client(sso.url, issuer.token(["staff", "search"])) as sdk:
        record = sso.metrics_record(sdk.completions.create(**completion(user="somebody else")).id)
        assert (record["key_name"], record["user"]) == ("search", "zoe")
        assert sso.metrics_record(batch_id=start_batch(sdk, 1, max_tokens=1))["user"] == "zoe"


def test_of_several_teams_a_header_chooses_one(sso, issuer):
    def team(chosen):
        headers = {"Authorization": f"Bearer {issuer.token(['search', 'filed'])}", "OpenAI-Project": chosen}
        return httpx.get(f"{sso.url}/team", headers=headers).json().get("team", {}).get("id")

    assert list(map(team, ["filed", "search", "thrifty", ""])) == ["filed", "search", None, None]


@pytest.mark.parametrize(
    "changes",
    [
        {"aud": "other"},
        {"aud": None},
        {"exp": 1},
        {"exp": None},
        {"nbf": 1 << 33},
        {"iss": "http://127.0.0.1:1"},
        {"sub": None},
        {"groups": "absent"},
        {"groups": {"a": 1}},
        {"groups": None},
    ],
)
def test_a_token_with_a_wrong_claim_is_refused(sso, issuer, changes):
    assert status(sso, issuer.token("search", **changes)) == 401


def test_a_token_that_the_issuer_did_not_sign_is_refused(sso, issuer):
    claims, header = issuer.claims("search"), {"kid": issuer.kid}
    public = issuer.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    start = b".".join(
        base64url_encode(json.dumps(part).encode()) for part in (header | {"alg": "HS256"}, claims)
    )
    with contextlib.closing(Issuer()) as other:
        forged = [jwt.encode(claims, other.key, "RS256", header)]
        other.rotate("ES256")
        forged.append(jwt.encode(claims, other.key, "ES256", header))
    forged += [
        jwt.encode(claims, None, "none", header),
        (start + b"." + base64url_encode(hmac.digest(public, start, hashlib.sha256))).decode(),
        "a.b.c",
    ]
    assert [status(sso, token) for token in forged] == [401] * 5
    assert get(sso.url, "/admin/requests", issuer.token("search")).status_code == 403


def test_rotated_keys_work_at_once_and_unknown_ones_do_not_flood_the_issuer(sso, issuer):
    old = issuer.token("search")
    wait_for(lambda: status(sso, old) == 200)
    issuer.rotate("ES256")
    assert status(sso, issuer.token("search")) == 200
    fetches, began = issuer.fetches, time.monotonic()
    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda _: status(sso, old), range(20))) == {401}
    assert issuer.fetches - fetches <= time.monotonic() - began + 1
