"""The embedded Kafka: its downloads, its data folder and its errors."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tailrace.local.broker import jars, java
from tailrace.local.broker.data import try_lock
from tailrace_runtime.errors import UserError
from tests.harness import Broker, run
from tests.harness.ports import free_port
from tests.harness.topics import read_records, write_record


async def test_records_survive_kill_and_restart_on_another_port(tmp_path):
    folder = tmp_path / "dätä 📁 \\ dir"
    with Broker(folder).wait_ready() as first:
        admin = AIOKafkaAdminClient(bootstrap_servers=first.address)
        await admin.start()
        await admin.create_topics([NewTopic("kept", 1, 1)])
        await admin.close()
        await write_record(first.address, "kept", b"one")
    with Broker(folder).wait_ready() as second:
        await write_record(second.address, "kept", b"two")
        assert [record.value for record in await read_records(second.address, "kept")] == [b"one", b"two"]


def test_the_command_becomes_java_and_listens_on_loopback_only(broker):
    process = psutil.Process(broker.pid)
    assert process.name() == "java"
    listeners = [one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    assert listeners == ["127.0.0.1", "127.0.0.1"]


def test_a_busy_port_gets_one_sentence(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("broker", "--port", port, "--data-dir", tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"Port {port} on 127.0.0.1 is already in use" in result.stderr


def test_a_data_folder_in_use_gets_one_sentence(broker):
    result = run("broker", "--port", free_port(), "--data-dir", broker.folder)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Another broker is using" in result.stderr


def test_the_default_data_folder_is_the_users_own_for_that_port(tmp_path):
    port = free_port()
    folder = tmp_path / f"tailrace/broker-{port}"
    assert try_lock(folder, "kafka.lock")
    result = run("broker", "--port", port, env={"XDG_DATA_HOME": tmp_path})
    assert f"Another broker is using {folder}" in result.stderr


def test_a_bad_property_is_named(tmp_path):
    result = run(
        "broker", "--port", free_port(), "--data-dir", tmp_path, "--broker-property", "num.io.threads=x"
    )
    assert result.returncode == 2
    assert "num.io.threads" in result.stderr.splitlines()[-1]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A Maven repository on disk, and an empty cache."""
    repository = tmp_path / "repository"
    for jar, file in zip(
        jars.pinned(), jars.ensure_jars(os.environ.get("TAILRACE_MAVEN_MIRROR")), strict=True
    ):
        (repository / jar.repository_path).parent.mkdir(parents=True)
        (repository / jar.repository_path).symlink_to(file)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return repository


def test_concurrent_starts_download_once_and_later_ones_need_no_network(mirror, capsys):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(jars.ensure_jars, [mirror.as_uri()] * 3))
    assert capsys.readouterr().err.count("Downloading") == 1
    assert results == [jars.ensure_jars((mirror / "absent").as_uri())] * 3


def test_a_damaged_jar_is_fetched_again(mirror):
    file = jars.ensure_jars(mirror.as_uri())[0]
    good = file.read_bytes()
    file.write_bytes(good[:100])
    jars.ensure_jars(mirror.as_uri())
    assert file.read_bytes() == good


def test_a_jar_with_the_wrong_checksum_is_refused(mirror, tmp_path):
    jar = jars.pinned()[0]
    (mirror / jar.repository_path).unlink()
    (mirror / jar.repository_path).write_bytes(b"something else")
    with pytest.raises(UserError, match="does not match its pinned checksum"):
        jars.ensure_jars(mirror.as_uri())
    assert not list((tmp_path / "cache").rglob(jar.name))


def test_an_unreachable_mirror_is_named(mirror):
    with pytest.raises(UserError, match=r"Cannot download .*--maven-mirror"):
        jars.ensure_jars(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(("version", "major"), [("1.8.0_402", 1), ("17.0.15", 17), ("25", 25), ("26-ea", 26)])
def test_java_versions_are_read(tmp_path, version, major):
    program = tmp_path / "java"
    program.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\" 2025-04-15' >&2\n")
    program.chmod(0o755)
    assert java.major_version(program) == major


def test_no_java_and_no_way_to_get_it_is_explained(tmp_path, monkeypatch):
    for name in ("PATH", "JAVA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(UserError, match=r"Cannot install Java .*--conda-mirror"):
        java.ensure_java((tmp_path / "absent").as_uri())
