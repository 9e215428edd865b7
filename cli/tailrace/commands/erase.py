"""`tailrace erase`: deletes streams, files and batches, stops those that still run, and trims the log."""

import argparse
import asyncio
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from tailrace.analytics.log import CREATION_OPTIONS
from tailrace.analytics.output import count, print_stderr, replacing, say
from tailrace.options.parsing import add_options, read_options
from tailrace.storage import StorageSettings, open_storage
from tailrace_gateway.erasing.eraser import Erased, Eraser
from tailrace_gateway.erasing.forgetting import Forgetting
from tailrace_gateway.erasing.targets import Targets
from tailrace_runtime.encoding.records import BadRecord, decode, validate
from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import topics_of
from tailrace_schemas.records.receipts import Receipt

# A variable that was set for another command must not choose what is erased, so these are flags alone.
_CHOICES = {
    "--id": ("ID", "The ids of answers, conversations, files and batches."),
    "--user": ("USER", "Erase all data of these users. With --key, only their data under those keys."),
    "--key": ("NAME", "Erase all data of the API keys with these names."),
}
_REMAINS = [
    "The user's name, the key's name and `custom_id` in the `metrics` topic, until its retention.",
    "Records in the `submissions` and `answers` topics, until their retention.",
    "Recordings, backups and old versions in a bucket. After a restore, run `tailrace erase --apply`.",
]
_REMAINS_IN_POSTGRES = (
    "Deleted rows in PostgreSQL's own files and write-ahead log, until it reuses the space."
)


class EraseSettings(StorageSettings):
    dry_run: bool = Field(default=False, description="Only print what would be erased.")
    receipt: Path | None = Field(default=None, description="Write a receipt, without text, to this file.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (metavar, text) in _CHOICES.items():
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    parser.add_argument("--apply", type=Path, metavar="FILE", help="Repeat a receipt, as after a restore.")
    add_options(parser, EraseSettings, skip=CREATION_OPTIONS)
    parser.epilog = (
        "Every option but --id, --user, --key and --apply is also an environment variable, TAILRACE_<OPTION>."
    )


def run(args: argparse.Namespace) -> int:
    """Return 1 if the log still has some of the text."""
    settings = read_options(EraseSettings, args)
    if args.apply and (args.id or args.user or args.key):
        raise UserError("--apply takes its choice from the receipt, so leave out --id, --user and --key.")
    if settings.receipt and not settings.receipt.absolute().parent.is_dir():
        raise UserError(f"Cannot write {settings.receipt}: its folder does not exist.")
    targets = _read_receipt(args.apply) if args.apply else Targets.named(args.id, args.user, args.key)
    return asyncio.run(_run(settings, targets, explains=not args.apply))


def _read_receipt(path: Path) -> Targets:
    try:
        receipt = validate(Receipt, decode(read_text(path).encode()))
    except BadRecord as error:
        raise UserError(f"{path} is not a receipt from `tailrace erase --receipt` ({error}).") from None
    return Targets.of(receipt.ids, receipt.users, receipt.keys, receipt.erased_at.timestamp() * 1000)


async def _run(settings: EraseSettings, targets: Targets, *, explains: bool) -> int:
    async with open_storage(settings, topics_of("erase")) as (cluster, writer, registry, store):
        eraser = Eraser(cluster, writer, store, targets, is_dry=settings.dry_run)
        mentions = await eraser.run()
        if explains:
            _explain(targets, eraser.erased)
        _report(eraser.erased, settings.dry_run)
        if settings.dry_run:
            return 0
        receipt = _receipt(targets, eraser.erased, is_postgres=store.database.connections.path is None)
        # The wait may be long, and may be interrupted.
        _save(receipt, settings.receipt)
        if mentions.last:
            print_stderr("Waiting until the log is trimmed. That goes on if you stop this command.")
        problem, gone_by_ms = await Forgetting(cluster, registry, mentions, print_stderr).run()
    receipt.is_gone_from_log, receipt.gone_from_disks_by = not problem, _time(gone_by_ms)
    _save(receipt, settings.receipt)
    when = f"{receipt.gone_from_disks_by:%Y-%m-%d %H:%M} UTC"
    if problem:
        print_stderr(
            f"{problem}. The log still has the text, and Kafka's own retention removes it by {when}."
        )
    elif receipt.gone_from_disks_by > datetime.now(UTC):
        print_stderr(f"The text is gone from the log. The brokers remove its files by about {when}.")
    elif mentions.last:
        print_stderr("The text is gone from the log.")
    return 1 if problem else 0


def _time(ms: float) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def _receipt(targets: Targets, erased: Erased, *, is_postgres: bool) -> Receipt:
    return Receipt(
        erased_at=_time(min(targets.before_ms, datetime.now(UTC).timestamp() * 1000)),
        users=sorted(targets.users),
        keys=sorted(targets.owners),
        ids=sorted({*erased.streams, *erased.files, *erased.batches, *erased.unknown}),
        changed=sorted(erased.changed),
        remains=[*_REMAINS, _REMAINS_IN_POSTGRES] if is_postgres else _REMAINS,
    )


def _save(receipt: Receipt, path: Path | None) -> None:
    if path:
        with replacing(path) as file:
            file.write(receipt.model_dump_json(indent=1).encode() + b"\n")


def _explain(targets: Targets, erased: Erased) -> None:
    """Warn about data that a user might believe to be erased, but that is not."""
    for item_id in sorted(erased.unknown):
        print_stderr(f"{item_id} is not stored: it has expired or been removed, or the id is wrong.")
    for file_id in sorted(erased.inputs_left):
        print_stderr(f"The input file {file_id} stays until it is erased by its own id.")
    for batch_id in sorted(set(filter(None, map(erased.streams.get, targets.streams))) - erased.batches):
        print_stderr(f"The input of {batch_id} keeps the request until it is erased too.")


def _report(erased: Erased, is_dry: bool) -> None:
    new = sorted(erased.streams.keys() - erased.earlier)
    for ids in (new, erased.conversations, erased.files, erased.batches, erased.changed):
        for item_id in sorted(ids):
            say(item_id)
    batches = "1 batch" if len(erased.batches) == 1 else f"{len(erased.batches):,} batches"
    summary = f"{count(len(new), 'stream')}, {count(len(erased.files), 'file')} and {batches}"
    if erased.conversations:
        summary = f"{count(len(erased.conversations), 'conversation')}, {summary}"
    if erased.changed:
        summary += f", and lines of {len(erased.changed):,} shared files and batches"
    before = f"; {count(len(erased.earlier), 'stream')} had been deleted before" if erased.earlier else ""
    print_stderr(f"{'Would erase' if is_dry else 'Erased'} {summary}{before}.")
