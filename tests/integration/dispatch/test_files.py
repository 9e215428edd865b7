"""`/v1/files`, with OpenAI's SDK."""

import httpx
import openai
import pytest

from tailrace_schemas.api.batches import MAX_FILE_BYTES
from tests.harness import get
from tests.integration.api.helpers import openai_client


def test_any_gateway_serves_a_file_and_only_to_its_key(fleet, ann, bob):
    content = bytes(range(256)) * 50_000
    file = ann.files.create(file=("../Tides 潮 <b>.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename) == (len(content), "../Tides 潮 <b>.jsonl")

    elsewhere = openai_client(fleet.gateways[1].url, "sk-ann")
    assert elsewhere.files.retrieve(file.id) == file
    assert elsewhere.files.content(file.id).content == content
    assert file.id not in [one.id for one in bob.files.list()]
    for call in (bob.files.retrieve, bob.files.content, bob.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)

    assert elsewhere.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError, match="expired or been deleted"):
        ann.files.retrieve(file.id)
    assert not list(fleet.folder.glob(f"*/data/{file.id}/*"))


def test_files_are_listed_in_pages(bob):
    made = [bob.files.create(file=b"{}", purpose="batch").id for _ in range(5)]
    assert [file.id for file in bob.files.list(limit=2, purpose="batch")][:5] == made[::-1]
    assert [file.id for file in bob.files.list(limit=2, order="asc", after=made[0])] == made[1:]


def test_a_bad_upload_names_its_cause_and_leaves_nothing(fleet, ann):
    before = set(fleet.folder.glob("*/data/*/*"))
    with pytest.raises(openai.BadRequestError, match="purpose"):
        ann.files.create(file=b"{}", purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="seconds"):
        ann.files.create(file=b"{}", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    post = {"url": f"{fleet.url}/v1/files", "headers": {"x-api-key": "sk-ann"}, "trust_env": False}
    assert "multipart/form-data" in httpx.post(**post, json={}).json()["error"]["message"]
    assert httpx.post(**post, files={"purpose": (None, "batch")}).json()["error"]["param"] == "file"
    assert set(fleet.folder.glob("*/data/*/*")) <= before


def test_a_file_over_the_limit_is_refused(ann, tmp_path):
    with (tmp_path / "large").open("w+b") as large:
        large.truncate(MAX_FILE_BYTES + 1)
        with pytest.raises(openai.APIStatusError, match=str(MAX_FILE_BYTES)) as refused:
            ann.files.create(file=large, purpose="batch")
    assert refused.value.status_code == 413


def test_a_file_has_the_life_that_is_asked(ann):
    life = {"anchor": "created_at", "seconds": 3600}
    file = ann.files.create(file=b"{}", purpose="batch", expires_after=life)
    assert file.expires_at == file.created_at + 3600


def test_without_a_store_the_error_names_the_flag(fleet):
    with fleet.add_gateway() as gateway:
        for path in ("/v1/files", "/v1/batches", "/v1/messages/batches"):
            status, text = get(gateway.wait_ready().url + path)
            assert (status, "--files-url" in text) == (501, True)
        gateway.terminate()
