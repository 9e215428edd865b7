"""Files and batches on a real S3 server."""

import openai
import pytest

from tests.harness import Process, get
from tests.harness.ports import free_port
from tests.harness.programs import program
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ended, jsonl, line, submit, texts

USER, SECRET = "tailrace", "tailrace-secret"


@pytest.fixture
def s3(tmp_path):
    program("minio")
    # A folder that is there at the start is a bucket.
    (tmp_path / "s3/bucket").mkdir(parents=True)
    address = f"127.0.0.1:{free_port()}"
    env = {
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--address", address, "--certs-dir", tmp_path / "certs", tmp_path / "s3"]
    with Process(command, tmp_path / "minio.log", env) as server:
        server.url = f"http://{address}"
        server.wait_until(lambda: get(f"{server.url}/minio/health/cluster")[0] == 200, "the S3 server")
        yield server


def test_a_batch_of_several_parts(s3, new_stack, script_model):
    env = {
        "AWS_ENDPOINT_URL": s3.url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    new_stack.add_script_engine(script_model), new_stack.add_pipeline()
    new_stack.add_gateway("--files-url", "s3://bucket/team/tailrace", env=env)
    new_stack.add_dispatcher("--files-url", "s3://bucket/team/tailrace", env=env)
    locked_out = new_stack.add_gateway(
        "--files-url", "s3://bucket", env=env | {"AWS_SECRET_ACCESS_KEY": "no"}
    )
    client = openai_client(new_stack.wait_ready().url)

    names = [f"line-{number}" for number in range(24)]
    content = jsonl(line(name, ignored="x" * 500_000) for name in names)
    batch = ended(client, submit(client, content))
    assert texts(client, batch) == {name: name for name in names}
    assert client.files.content(batch.input_file_id).content == content
    assert {file.id for file in client.files.list()} == {batch.input_file_id, batch.output_file_id}
    client.files.delete(batch.input_file_id)
    with pytest.raises(openai.NotFoundError):
        client.files.content(batch.input_file_id)

    with pytest.raises(openai.InternalServerError, match="file store"):
        openai_client(locked_out.url).files.create(file=b"{}", purpose="batch")
    assert "403" in locked_out.log
