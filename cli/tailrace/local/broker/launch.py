"""Prepares a data folder, and builds the command that runs Kafka on it."""

import os
import shutil
import subprocess
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path

from tailrace.local.broker.config import JVM_FLAGS
from tailrace.local.broker.jars import ensure_jars
from tailrace.local.broker.java import ensure_java
from tailrace_runtime.errors import UserError


def java_command(maven_mirror: str | None = None, conda_mirror: str | None = None) -> list[str]:
    """Return the Java command with Kafka on its class path, and download either if it is missing."""
    class_path = os.pathsep.join(map(str, ensure_jars(maven_mirror)))
    return [str(ensure_java(conda_mirror)), *JVM_FLAGS, "-cp", class_path]


def new_cluster_id() -> str:
    return urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


def prepare(
    java: Sequence[str],
    data_dir: Path,
    properties: Mapping[str, str],
    *,
    cluster_id: str | None = None,
    format_args: Sequence[str] = (),
) -> list[str]:
    """Write the properties, format the log on first use, and return the broker's command.

    The nodes of one cluster share a `cluster_id`. `format_args` go to Kafka's storage tool.
    """
    data_dir = data_dir.absolute()
    if "," in str(data_dir):
        raise UserError(f"Kafka cannot use a folder with a comma in its path: {data_dir}.")
    log, file = data_dir / "kafka-log", data_dir / "kafka.properties"
    if not log.exists():
        # Format under another name, so that a crash cannot leave a half-formatted log.
        fresh = data_dir / "kafka-log.new"
        shutil.rmtree(fresh, ignore_errors=True)
        _write(file, {**properties, "log.dirs": str(fresh)})
        _format(java, [f"--cluster-id={cluster_id or new_cluster_id()}", f"--config={file}", *format_args])
        fresh.rename(log)
    _write(file, {**properties, "log.dirs": str(log)})
    return [*java, "kafka.Kafka", str(file)]


def _format(java: Sequence[str], arguments: list[str]) -> None:
    tool = [*java, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", *arguments]
    result = subprocess.run(
        tool, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        lines = [line for line in result.stdout.splitlines() if line and not line[0].isspace()]
        raise UserError(f"Kafka could not format its log: {lines[-1] if lines else result.returncode}")


def _write(file: Path, properties: Mapping[str, str]) -> None:
    file.touch(mode=0o600)  # Properties can hold passwords.
    file.write_text("".join(f"{key}={_escape(value)}\n" for key, value in properties.items()))


def _escape(value: str) -> str:
    """Escape a value for Java, which reads properties as Latin-1 with backslash escapes of UTF-16."""
    units = memoryview(value.encode("utf-16")).cast("H")[1:]
    return "".join(
        chr(unit) if 32 <= unit < 127 and chr(unit) != "\\" else f"\\u{unit:04x}" for unit in units
    )
