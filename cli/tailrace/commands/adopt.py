"""`tailrace adopt`: makes another database or file store the cluster's own, as when the old one is lost."""

import argparse
import asyncio
import secrets

from tailrace.analytics.log import CREATION_OPTIONS, connect
from tailrace.analytics.output import print_stderr
from tailrace.options.parsing import add_options, read_options
from tailrace.storage import StorageSettings, as_user_errors, open_any_database, open_database
from tailrace_gateway.importing.files import open_store
from tailrace_gateway.storage.file_store import FileStore
from tailrace_runtime.database.identity import adopt, update_installation
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import topics_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["database", "files"], help="Adopt --database-url, or --files-url.")
    add_options(parser, StorageSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    settings = read_options(StorageSettings, args)
    name = asyncio.run(_adopt_database(settings) if args.what == "database" else _adopt_files(settings))
    print_stderr(f"This cluster now uses {name}. Give it to every service.")
    return 0


async def _adopt_database(settings: StorageSettings) -> str:
    async with open_any_database(settings, topics_of("adopt")) as (cluster, registry, connections):
        await adopt(connections, cluster, registry)
        return connections.name


async def _adopt_files(settings: StorageSettings) -> str:
    if not (url := settings.files_url):
        raise UserError("Name the store to adopt, with --files-url.")
    async with connect(settings, topics_of("adopt")) as cluster, open_database(settings, cluster) as database:
        store = FileStore(url, database)
        with as_user_errors():
            # A store that cannot be reached must not take the place of the old one.
            store.objects.create_folder()
            await store.objects.paths("markers")
            await database.write(
                update_installation, files_id=secrets.token_hex(16), files_url=url, has_files=False
            )
            await database.refresh()
            await open_store(store, is_adopted=True)
    return url
