"""`tailrace broker`: becomes Kafka's Java process, so that signals reach it and no Python stays resident."""

import argparse
import fcntl
import os
import sys
from pathlib import Path

from tailrace.broker.config import single_node
from tailrace.broker.launch import java_command, prepare
from tailrace.broker.settings import BrokerSettings
from tailrace.children import TemporaryFolder
from tailrace.options import add_options, read_options
from tailrace.ports import free_port, require_free
from tailrace_runtime.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, BrokerSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(BrokerSettings, args)
    require_free("127.0.0.1", settings.port)
    data_dir = settings.data_dir or TemporaryFolder().path
    _claim(data_dir)
    java = java_command(settings.maven_mirror, settings.conda_mirror)
    extra = dict(item.split("=", 1) for item in settings.broker_property)
    command = prepare(java, data_dir, single_node(settings.port, free_port()) | extra)
    print(
        f"Starting Kafka on 127.0.0.1:{settings.port}, with its data in {data_dir}",
        file=sys.stderr,
        flush=True,
    )
    os.execv(command[0], command)


def _claim(data_dir: Path) -> None:
    """Takes a lock that Java inherits, so it lasts exactly as long as the broker."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(data_dir / "kafka.lock", os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another broker is using {data_dir}: choose another --data-dir.") from None
    except OSError as error:
        raise UserError(f"Cannot use {data_dir} as the data folder ({error.strerror}).") from None
    os.set_inheritable(lock, True)
