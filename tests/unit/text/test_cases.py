"""Recorded and model-written cases, through the command's own reading of a line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.commands.parse import Line
from tests.unit.text.support import calls_of, parse


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def implied_finish(case):
    """For cases that state none. They have no stop strings."""
    assert not case["request"].get("stop")
    if case["finish"] == "length":
        return "length"
    return "tool_calls" if case["expect"]["tool_calls"] else "stop"


def check(case, tidy=str, splits=None):
    result = parse(Line(**case).parsing(), "".join(case["chunks"]), case["finish"], splits)
    expected = case["expect"]
    assert tidy(result["content"]) == tidy(expected["content"]), case["id"]
    assert tidy(result["reasoning"]) == tidy(expected["reasoning"]), case["id"]
    assert calls_of(result) == [(call["name"], call["arguments"]) for call in expected["tool_calls"]], case[
        "id"
    ]
    assert result["finish_reason"] == (expected.get("finish_reason") or implied_finish(case)), case["id"]


CASES = [case for name in ("cases.jsonl", "slips.jsonl") for case in read(Path(__file__).with_name(name))]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_faults_that_users_of_other_servers_reported(case):
    check(case)


def test_dynamos_fixtures_apart_from_layout(shared):
    for case in read(shared / "cases" / "dynamo.jsonl"):
        check(case, lambda text: "".join(text.split()), splits=())


def command(*arguments, given=b""):
    return subprocess.run(
        [sys.executable, "-m", "tailrace", "parse", *arguments], input=given, capture_output=True
    )


def test_the_command_answers_every_line_and_goes_on_after_a_bad_one():
    lines = {
        b'{"chunks": ["a\\ud800"], "unknown": 1}': None,
        b'{"chunks": [], "tool_parser": "hermez"}': "hermes",
        b'{"chunks": "text"}': "chunks",
        b'{"chunks": [1]}': "chunks",
        b"{}": "chunks",
        b"[]": "object",
        b"{": "not JSON",
        b"[" * 100_000: "not JSON",
        b'{"chunks": ["\xff"]}': "UTF-8",
        b'{"chunks": [], "finish": "soon"}': "finish",
        b'{"chunks": [], "request": {"tools": [{"type": "function"}]}}': "name",
    }
    done = command(given=b"\n".join(lines))
    first, *errors = map(json.loads, done.stdout.splitlines())
    assert first == {"content": "a\ud800", "reasoning": "", "tool_calls": [], "finish_reason": "stop"}
    for answer, cause in zip(errors, list(lines.values())[1:], strict=True):
        assert cause in answer["error"]
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("given", [b"", b"model text\n{}\n"])
def test_the_command_fails_if_it_could_read_no_line(given):
    done = command(given=given)
    assert done.returncode == 2 and b"No line could be read" in done.stderr
    assert len(done.stdout.splitlines()) == len(given.splitlines())


def test_the_command_reads_files_as_editors_save_them(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / encoding).write_bytes('{"chunks": ["é\u2028"]}\r\n\r\n'.encode(encoding))
    done = command(tmp_path / "utf-8-sig", tmp_path / "utf-16", tmp_path / "absent")
    assert [json.loads(line)["content"] for line in done.stdout.splitlines()] == ["é\u2028"] * 2
    assert done.returncode == 2 and b"absent: No such file" in done.stderr
