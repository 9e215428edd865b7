"""`tailrace up`, as a user meets it."""

import json
import os
import re
import signal
import socket
import stat
import subprocess

import openai
import psutil
import pytest

from tailrace.local.broker.data import folder_for_port
from tests.harness import Stack, run
from tests.harness.ports import free_port
from tests.harness.waiting import wait_gone
from tests.integration.dispatch.batches import ended, line, submit, texts, with_answers
from tests.system.clusters.support import store, stored_text
from tests.system.stack.support import Up, ask, assert_serves, client

KEY = "the-secret-key"


@pytest.fixture(scope="module")
def up(tmp_path_factory, script_flags):
    folder = tmp_path_factory.mktemp("up")
    flags = [*script_flags, "--data-dir", folder / "data", "--api-key", f"alice={KEY}", "--prefix", "mine"]
    with Up(folder, *flags, env={"TAILRACE_MAX_MODEL_LEN": 500}) as up:
        yield up.wait_ready()


def one_sentence(result):
    lines = [one for one in result.stderr.splitlines() if one.startswith("tailrace ")]
    assert (result.returncode, len(lines)) == (2, 1), result.stderr
    assert "Traceback" not in result.stderr
    return lines[0]


def test_the_printed_curl_line_streams_an_answer(up):
    command = re.search(r"curl .*", up.log)[0]
    result = subprocess.run(
        command, shell=True, env=os.environ | {"API_KEY": KEY}, capture_output=True, text=True
    )
    *events, done = re.findall(r"^data: (.*)$", result.stdout, re.MULTILINE)
    assert done == "[DONE]"
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)


def test_options_reach_the_services_and_secrets_stay_out_of_sight(up, tmp_path):
    with pytest.raises(openai.AuthenticationError):
        ask(up.url, api_key="wrong")
    with client(up.url, KEY) as sdk, pytest.raises(openai.BadRequestError, match="500"):
        sdk.completions.create(model="m", prompt=[1] * 501)
    topics = Stack(re.search(r"Kafka at ([\d.]+:\d+)\. Try", up.log)[1], tmp_path, prefix="mine")
    assert topics.metrics_record(ask(up.url, api_key=KEY).id)["key_name"] == "alice"
    assert KEY not in up.log + " ".join(word for child in up.descendants() for word in child.cmdline())


def test_a_killed_child_is_restarted(up):
    os.kill(up.pids("gateway")[0], signal.SIGKILL)
    up.wait_until(lambda: len(up.pids("gateway")) == 2)
    assert_serves(up.url, KEY)


def test_a_second_one_cannot_share_the_data_folder(up, script_flags):
    result = run("up", "--port", free_port(), *script_flags, "--data-dir", up.log_file.parent / "data")
    assert "Another broker is using" in one_sentence(result)
    assert_serves(up.url, KEY)


def test_responses_files_and_a_running_batch_outlive_ctrl_c(tmp_path, script_flags):
    home, names = tmp_path / "home", [f"line {number}" for number in range(30)]
    flags = [*script_flags, "--max-num-seqs", 4]
    with Up(tmp_path, *flags, env={"XDG_DATA_HOME": home}).wait_ready() as up, client(up.url) as sdk:
        (folder,) = (home / "tailrace").iterdir()
        assert f"Its data is kept in {folder}" in up.log
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        stored, file = store(up.url, "Kept."), sdk.files.create(file=b"{}", purpose="batch")
        slow = line("slow", text="one two three four five six seven eight", step_ms=300)
        batch = submit(sdk, [slow, *(line(name, step_ms=200) for name in names)])
        assert with_answers(sdk, batch, 1).status == "in_progress"
        assert up.interrupt() == 0

        up.restart().wait_ready()
        assert stored_text(up.url, stored) == "Kept."
        assert sdk.files.content(file.id).content == b"{}"
        expected = {"slow": slow["body"]["engine_options"]["text"]} | {name: name for name in names}
        assert texts(sdk, ended(sdk, batch)) == expected


def test_a_temporary_one_keeps_nothing_after_kill_9_and_spares_a_neighbour(up, tmp_path, script_flags):
    env = {"XDG_DATA_HOME": tmp_path / "home"}
    with Up(tmp_path, *script_flags, "--temporary", env=env).wait_ready() as second:
        assert_serves(second.url)
        descendants = second.descendants()
        assert "java" in [process.name() for process in descendants]
        data = re.search(r"Its data is in (.+), which is removed", second.log)[1]
        assert os.path.exists(data)
        second.signal(signal.SIGKILL)
        wait_gone(descendants)
    assert not os.path.exists(data) and not (tmp_path / "home").exists()
    assert_serves(up.url, KEY)


def test_on_the_users_kafka_files_stay_and_sigterm_lets_a_stream_finish(
    broker, new_stack, tmp_path, script_flags
):
    text = "one two three four five six seven eight " * 5
    env = {"XDG_CACHE_HOME": tmp_path / "cache", "XDG_DATA_HOME": tmp_path / "home"}
    # Earlier releases kept the files in the cache folder, and had the topic `results`.
    cached, file = tmp_path / "cache/tailrace/files" / new_stack.prefix, "file-" + "1" * 35
    listing = {
        "v": 1,
        "id": file,
        "bytes": 2,
        "filename": "a",
        "purpose": "batch",
        "created_at": 0,
        "expires_at": 2**40,
    }
    for path, content in {f"files/open/{file}": json.dumps(listing), f"data/{file}/content": "{}"}.items():
        (cached / path).parent.mkdir(parents=True)
        (cached / path).write_text(content)
    new_stack.create_topic("results", 1)
    flags = [*script_flags, *new_stack.kafka_flags]
    with Up(tmp_path, *flags, env=env).wait_ready() as up, client(up.url) as sdk:
        assert sdk.files.content(file).content == b"{}"
        assert f"kept at {(tmp_path / 'home').as_uri()}" in up.log and not cached.exists()
        descendants = up.descendants()
        assert "java" not in [process.name() for process in descendants]
        options = {"engine_options": {"text": text, "step_ms": 20}}
        stream = sdk.completions.create(
            model="m", prompt="Go", max_tokens=999, stream=True, extra_body=options
        )
        first = next(stream)
        up.terminate(wait=False)
        assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == text
        assert up.wait() == 0
        wait_gone(descendants)
    assert new_stack.metrics_record(first.id)["status"] == "completed"
    assert psutil.pid_exists(broker.pid)


def test_each_port_has_its_own_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    first, second, first_again, any_port, any_other = (
        folder_for_port("up", port) for port in (1, 2, 1, 0, 0)
    )
    assert first == first_again == tmp_path / "tailrace/up-1"
    assert len({first, second, any_port, any_other}) == 4


def test_a_data_folder_that_cannot_be_used(script_flags, tmp_path):
    flags = ["--port", free_port(), *script_flags]
    (file := tmp_path / "file").touch()
    assert f"Cannot use {file}" in one_sentence(run("up", *flags, env={"XDG_DATA_HOME": file}))
    assert "not both" in one_sentence(run("up", *flags, "--temporary", "--data-dir", tmp_path))


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in one_sentence(run("up", "--port", port))


def test_an_unknown_model():
    flags = ["--port", free_port(), "--engine", "script", "--model", "nobody/nothing"]
    assert "Unknown model nobody/nothing" in one_sentence(run("up", *flags, env={"HF_HUB_OFFLINE": 1}))


def test_an_unreachable_broker(script_flags):
    kafka = f"127.0.0.1:{free_port()}"
    result = run("up", "--port", free_port(), *script_flags, "--kafka", kafka, "--kafka-wait", 0.5)
    assert f"Cannot reach Kafka at {kafka}" in one_sentence(result)


def test_a_vllm_flag_on_another_engine(script_flags):
    result = run("up", "--port", free_port(), *script_flags, "--tensor-parallel-size", 2)
    assert "Unknown option --tensor-parallel-size" in one_sentence(result)
