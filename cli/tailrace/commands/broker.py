"""`tailrace broker`: becomes Kafka's Java process, so that signals reach it and no Python stays resident."""

import argparse
import os
from pathlib import Path

from tailrace.local.broker.config import single_node
from tailrace.local.broker.data import folder_for_port, try_lock
from tailrace.local.broker.launch import java_command, prepare
from tailrace.local.broker.settings import BrokerSettings
from tailrace.local.children import TemporaryFolder
from tailrace.local.ports import free_port, require_free
from tailrace.local.supervisor import say
from tailrace.options.parsing import add_options, read_options
from tailrace_runtime.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, BrokerSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(BrokerSettings, args)
    require_free("127.0.0.1", settings.port)
    if settings.temporary:
        data_dir = TemporaryFolder().path
    else:
        data_dir = settings.data_dir or folder_for_port("broker", settings.port)
    _claim(data_dir)
    java = java_command(settings.maven_mirror, settings.conda_mirror)
    extra = dict(item.split("=", 1) for item in settings.broker_property)
    command = prepare(java, data_dir, single_node(settings.port, free_port()) | extra)
    say(f"Starting Kafka on 127.0.0.1:{settings.port}, with its data in {data_dir}")
    os.execv(command[0], command)


def _claim(data_dir: Path) -> None:
    """Take a lock that Java inherits, so that the lock lasts exactly as long as the broker."""
    if (lock := try_lock(data_dir, "kafka.lock")) is None:
        raise UserError(f"Another broker is using {data_dir}: choose another --data-dir.")
    os.set_inheritable(lock, True)
