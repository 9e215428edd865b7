"""`tailrace backup`: saves the database and the files, while the stack runs."""

import argparse
import asyncio
import os
from pathlib import Path

from pydantic import Field

from tailrace.analytics.log import CREATION_OPTIONS
from tailrace.analytics.output import print_stderr, replacing
from tailrace.options.parsing import add_options, read_options
from tailrace.storage import StorageSettings, open_storage
from tailrace_gateway.backup import write_backup
from tailrace_runtime.kafka.topics import topics_of


class BackupSettings(StorageSettings):
    output: Path = Field(description="The file to write.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, BackupSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    """Return 1 if the file store has lost objects, which the backup then lacks."""
    settings = read_options(BackupSettings, args)
    # The backup has every team's prompts.
    earlier_mask = os.umask(0o077)
    try:
        lost = asyncio.run(_back_up(settings))
    finally:
        os.umask(earlier_mask)
    for path in lost:
        print_stderr(f"The file store has lost {path}, so the backup lacks it.")
    print_stderr(f"Saved {settings.output}.")
    return 1 if lost else 0


async def _back_up(settings: BackupSettings) -> list[str]:
    async with open_storage(settings, topics_of("backup")) as storage:
        with replacing(settings.output) as file:
            return await write_backup(storage.store, file)
