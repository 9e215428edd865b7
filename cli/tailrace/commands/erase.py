"""`tailrace erase`: deletes streams, files and batches, and stops those that still run."""

import argparse
import asyncio
import sqlite3
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import Field

from tailrace.analytics.log import CREATION_OPTIONS, connect, scratch
from tailrace.analytics.output import count, print_stderr, say
from tailrace.options.parsing import add_options, read_options
from tailrace_gateway.erasing.deleted import DeletedStreams
from tailrace_gateway.erasing.listings import ListingSearch
from tailrace_gateway.erasing.marks import Marks
from tailrace_gateway.erasing.streams import StreamSearch
from tailrace_gateway.erasing.targets import Targets
from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.batches import Batches, api_of, streams_of
from tailrace_gateway.storage.files import Files
from tailrace_gateway.storage.objects import Storage
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import topics_of
from tailrace_runtime.service.settings import FilesUrl, KafkaSettings

# A variable that was set for another command must not choose what is erased, so these are flags alone.
_CHOICES = {
    "--id": ("ID", "The ids of answers, files and batches."),
    "--user": ("USER", "Erase all data of these users. With --key, only their data under those keys."),
    "--key": ("NAME", "Erase all data of the API keys with these names."),
}


class EraseSettings(KafkaSettings):
    kafka_wait: float = Field(default=15, gt=0, description="Seconds to wait for an answer from Kafka.")
    files_url: FilesUrl = Field(default=None, description="The same URL as the gateways' --files-url.")
    dry_run: bool = Field(default=False, description="Only print what would be erased.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (metavar, text) in _CHOICES.items():
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    parser.add_argument("--no-files", action="store_true", help="The gateways have no --files-url.")
    add_options(parser, EraseSettings, skip=CREATION_OPTIONS)
    parser.epilog = (
        "Every option but --id, --user, --key and --no-files is also an environment variable, "
        "TAILRACE_<OPTION>."
    )


def run(args: argparse.Namespace) -> int:
    """Return 1 if files or batches of the named users or keys may remain."""
    settings, targets = read_options(EraseSettings, args), Targets.of(args.id, args.user, args.key)
    storage = _open_storage(settings.files_url, targets)
    try:
        with scratch() as db:
            batches = asyncio.run(_run(settings, targets, storage, db))
    except ApiError:
        raise UserError(
            f"The store at {settings.files_url} failed; run this again to erase the rest."
        ) from None
    if storage.is_set_up or not targets.is_by_owner or (args.no_files and not batches):
        return 0
    hint = f"The log names the batch {min(batches)}." if batches else "If they have none, pass --no-files."
    print_stderr(f"Not all was searched: files and batches need the gateways' --files-url. {hint}")
    return 1


def _open_storage(url: str | None, targets: Targets) -> Storage:
    if not url and (targets.files or targets.batches):
        raise UserError("Erasing a file or a batch needs the gateways' --files-url.")
    # The store would create a missing folder, and the search would then find nothing.
    if url and url.startswith("file:") and not Path(unquote(urlsplit(url).path)).is_dir():
        raise UserError(f"--files-url {url} is not a folder on this machine.")
    return Storage(url)


async def _run(
    settings: EraseSettings, targets: Targets, storage: Storage, db: sqlite3.Connection
) -> set[str]:
    """Find and erase the targets. Return the ids of the batches that the found streams belong to."""
    async with connect(settings, topics_of("erase")) as cluster:
        marks, deleted = Marks(cluster), DeletedStreams(cluster, db)
        streams, listings = StreamSearch(cluster, db, targets), ListingSearch(storage, targets)
        await streams.run()
        if storage.is_set_up:
            await listings.run(streams)
        for batch_id in listings.batches:
            async for ids in streams_of(storage, batch_id):
                streams.add(ids)
        await deleted.load()
        _explain(targets, streams, listings)
        if not settings.dry_run:
            async with marks.writing():
                await _erase(marks, targets, storage, streams, listings)
        _report(settings.dry_run, deleted, streams, listings)
    return streams.batches


async def _erase(
    marks: Marks, targets: Targets, storage: Storage, streams: StreamSearch, listings: ListingSearch
) -> None:
    """Erase in an order that lets a second run find whatever an interrupted run left."""

    async def hide_new(ids: list[str]) -> None:
        await marks.hide(new := [stream_id for stream_id in ids if not streams.has(stream_id)])
        streams.add(new)

    for batch_id in listings.batches.keys() & streams.batch_entries.keys():
        await marks.stop_batch(*streams.batch_entries[batch_id])
    # A stream that was named but not found may still be on its way to the log.
    await marks.hide(stream_id for stream_id in targets.streams if not streams.has(stream_id))
    await marks.hide(stream.id for stream in streams.found())
    await marks.end(streams.found())
    await marks.withdraw(streams.found())
    for batch_id, owner in listings.batches.items():
        await Batches(storage, owner, api_of(batch_id)).delete(batch_id, hide_new)
    for file_id, owner in listings.files.items():
        await Files(storage, owner).delete(file_id)


def _explain(targets: Targets, streams: StreamSearch, listings: ListingSearch) -> None:
    """Warn about data that a user might believe to be erased, but that is not."""
    for stream_id in sorted(targets.streams):
        if not streams.has(stream_id):
            print_stderr(f"{stream_id} is not in the log: it has expired, or the id is wrong.")
    for item_id in sorted((targets.files | targets.batches) - {*listings.files, *listings.batches}):
        print_stderr(f"{item_id} is not in the store: it has been removed, or the id is wrong.")
    for file_id in sorted(listings.inputs_left):
        print_stderr(f"The input file {file_id} stays until it is erased by its own id.")
    if targets.streams:
        for batch_id in sorted(streams.batches - targets.batches):
            print_stderr(f"The results of {batch_id} keep their copy until that batch is erased.")


def _report(is_dry: bool, deleted: DeletedStreams, streams: StreamSearch, listings: ListingSearch) -> None:
    new = earlier = 0
    for stream in streams.found():
        if deleted.has(stream.id):
            earlier += 1
        else:
            new += 1
            say(stream.id)
    for item_id in (*listings.files, *listings.batches):
        say(item_id)
    batches = "1 batch" if len(listings.batches) == 1 else f"{len(listings.batches):,} batches"
    summary = f"{count(new, 'stream')}, {count(len(listings.files), 'file')} and {batches}"
    before = f"; {count(earlier, 'stream')} had been deleted before" if earlier else ""
    print_stderr(f"{'Would erase' if is_dry else 'Erased'} {summary}{before}.")
    if new or earlier:
        print_stderr("Kafka keeps the text of streams until retention removes it.")
