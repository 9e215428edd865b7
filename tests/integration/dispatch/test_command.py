"""`tailrace batch`."""

import json

import pytest

from tests.harness import run
from tests.harness.ports import free_port
from tests.integration.api.helpers import unique
from tests.integration.dispatch.batches import jsonl, line, said


@pytest.fixture
def command(fleet, tmp_path):
    def run_batch(content, *flags):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = [tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
        return run("batch", *files, "--url", f"{fleet.url}/v1", *flags, env={"OPENAI_API_KEY": "sk-ann"})

    return run_batch


def test_it_saves_the_results_and_a_second_run_joins_the_batch(command, tmp_path):
    name = unique()
    content = b"\xef\xbb\xbf\r\n" + jsonl([line(name), line("bad", temperature=-1)])
    first = command(content)
    assert first.returncode == 1
    assert "2/2" in first.stderr and "1 answered and 1 not" in first.stderr
    saved = (tmp_path / "out.jsonl").read_bytes()
    good, bad = map(json.loads, saved.splitlines())
    assert (said(good), bad["response"]["status_code"]) == (name, 400)

    assert "Joining" in command(content).stderr
    assert (tmp_path / "out.jsonl").read_bytes() == saved


def test_the_first_line_gives_the_endpoint(command, tmp_path):
    body = {"model": "m", "prompt": unique(), "max_tokens": 2}
    assert command(jsonl([line("a", "/v1/completions", body)])).returncode == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["object"] == "text_completion"


def test_a_route_that_batches_lack_is_named_as_the_file_has_it(command):
    result = command(b"\n" + jsonl([line("a", "/v1/audio/translations")]))
    assert result.returncode == 2
    assert "in.jsonl, line 2: `url` is '/v1/audio/translations', and must be one of /v1/chat" in result.stderr


def test_a_failure_names_its_cause_and_leaves_the_output(command, tmp_path):
    (tmp_path / "out.jsonl").write_text("earlier")
    for flags, cause in [
        ([], "in.jsonl, line 2: The line is not valid JSON"),
        (["--api-key", "wrong"], "401"),
        (["--url", f"http://127.0.0.1:{free_port()}"], "--url"),
    ]:
        result = command(jsonl([line("a")]) + b"{", *flags)
        assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
    assert (tmp_path / "out.jsonl").read_text() == "earlier"
