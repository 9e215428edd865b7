"""`tailrace restore`: fills a database and a file store from a backup, and makes them the cluster's own."""

import argparse
import asyncio
from pathlib import Path

from tailrace.analytics.log import CREATION_OPTIONS
from tailrace.analytics.output import print_stderr
from tailrace.options.parsing import add_options, read_options
from tailrace.storage import StorageSettings, open_any_database
from tailrace_gateway.backup import Backup, holds_data, open_backup
from tailrace_gateway.storage.objects import Objects
from tailrace_runtime.database.identity import adopt, install
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import topics_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="A file from `tailrace backup`.")
    parser.add_argument("--replace", action="store_true", help="Delete what the database holds now.")
    add_options(parser, StorageSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    settings = read_options(StorageSettings, args)
    with open_backup(args.file) as backup:
        name = asyncio.run(_restore(settings, backup, replaces=args.replace))
    print_stderr(
        f"Restored {args.file} into {name}, which is now this cluster's database. "
        "Repeat any later erasure, with `tailrace erase --apply RECEIPT`."
    )
    return 0


async def _restore(settings: StorageSettings, backup: Backup, *, replaces: bool) -> str:
    async with open_any_database(settings, topics_of("restore")) as (cluster, registry, connections):
        target = await install(connections, cluster)
        if not replaces and await connections.run(holds_data, writes=False):
            raise UserError(f"The database {connections.name} is not empty. Use another, or pass --replace.")
        url = settings.files_url or target.files_url
        if backup.paths and not url:
            raise UserError("The backup has files. Say where they go, with --files-url.")
        await backup.restore(connections, cluster, target, Objects(url) if url else None)
        await adopt(connections, cluster, registry)
        return connections.name
