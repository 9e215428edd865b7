"""`tailrace record`: saves streams from the log, after the fact."""

import argparse
import asyncio
import contextlib
import gzip
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import Field

from tailrace.analytics.log import CREATION_OPTIONS, connect, scratch
from tailrace.analytics.output import count, print_stderr, replacing
from tailrace.analytics.selection import FILTERS, Selection, SelectionSettings
from tailrace.options.parsing import add_options, flag, read_options
from tailrace.recordings.files import MOST_REMARKS
from tailrace.recordings.gather import gather
from tailrace.recordings.recorder import Recorder, Unrecordable
from tailrace.storage import open_database
from tailrace_gateway.storage.stream_store import deleted_among
from tailrace_runtime.database.database import Database
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.service.settings import DatabaseSettings
from tailrace_schemas.records.ids import stream_address


class RecordSettings(SelectionSettings, DatabaseSettings):
    output: Path | None = Field(
        default=None, description="The file to write, gzipped if it ends in .gz (default: standard output)."
    )
    limit: int | None = Field(
        default=None, ge=1, lt=1 << 62, description="Save only this many of the latest matching streams."
    )
    prompts: bool = Field(default=False, description="Include prompts, instructions and sampling options.")
    identities: bool = Field(
        default=False, description="Include who asked: key name, user, X-Request-Id, traceparent, metadata."
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="The id of an answer. Or choose by the options.")
    add_options(parser, RecordSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    """Return 1 if some streams could not be saved. If none could, the output file stays as it was."""
    settings = read_options(RecordSettings, args)
    if args.ids and (given := [name for name in (*FILTERS, "limit") if getattr(args, name) is not None]):
        raise UserError(f"Choose streams by id or by {flag(given[0])}, not by both.")
    if not (args.ids or settings.filters() or settings.limit):
        raise UserError(
            "Name the streams: by id, or with --since, --until, --model, --key, --outcome or --limit."
        )
    ids = _in_order(args.ids)
    with scratch() as db, replacing(settings.output) as file, contextlib.ExitStack() as stack:
        out: Any = file
        if settings.output and settings.output.suffix.lower() == ".gz":
            out = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        saved, missed = asyncio.run(_record(settings, ids, db, out))
        if not saved:
            raise UserError(
                "Nothing was saved." if missed or ids else f"No request matches {settings.filters()}."
            )
    print_stderr(f"Saved {count(saved, 'stream')}" + (f"; {missed:,} could not be." if missed else "."))
    return 1 if missed else 0


def _in_order(ids: list[str]) -> list[str]:
    addresses = {}
    for stream_id in map(str.strip, ids):
        if not (address := stream_address(stream_id)):
            raise UserError(f"{stream_id!r:.80} is not the `id` of an answer, such as chatcmpl-… or resp_….")
        addresses[stream_id] = address
    return sorted(addresses, key=addresses.__getitem__)


async def _record(
    settings: RecordSettings, ids: list[str], db: sqlite3.Connection, out: Any
) -> tuple[int, int]:
    topics = [Topic.TOKENS, Topic.CLEAN, Topic.MODELS, Topic.CLUSTER]
    if not ids:
        topics.append(Topic.METRICS)
    if settings.prompts:
        topics.append(Topic.REQUESTS)
    saved = missed = 0
    async with connect(settings, topics) as cluster, open_database(settings, cluster) as database:
        recorder = Recorder(cluster, prompts=settings.prompts, identities=settings.identities)
        if not ids:
            await Selection(db, settings, replayed=False).load(cluster)
        deleted = await database.read(deleted_among, ids)
        for stream_id in sorted(deleted):
            if (missed := missed + 1) <= MOST_REMARKS:
                print_stderr(f"{stream_id} has been deleted.")
        wanted = (
            [one for one in ids if one not in deleted] if ids else await _latest(db, database, settings.limit)
        )
        async for gathered in gather(cluster, database, db, wanted):
            try:
                out.write(await recorder.line(gathered))
                saved += 1
            except Unrecordable as reason:
                if (missed := missed + 1) <= MOST_REMARKS:
                    print_stderr(f"{gathered.id} {reason}.")
    return saved, missed


async def _latest(db: sqlite3.Connection, database: Database, limit: int | None) -> Iterable[str]:
    """Return the ids of the latest selected streams, oldest first, without deleted streams."""
    selected = (stream_id for (stream_id,) in db.execute("SELECT request_id FROM requests"))
    if deleted := await database.read(deleted_among, filter(stream_address, selected)):
        db.executemany("DELETE FROM requests WHERE request_id = ?", zip(deleted))
        print_stderr(f"Leaving out {count(len(deleted), 'deleted stream')}.")
    latest = "SELECT request_id, started_at_ms FROM requests ORDER BY 2 DESC LIMIT ?"
    rows = db.execute(f"SELECT request_id FROM ({latest}) ORDER BY started_at_ms", (limit or -1,))
    return (stream_id for (stream_id,) in rows)
