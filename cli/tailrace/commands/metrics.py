"""`tailrace metrics`: the metrics topic, summarised, exported or followed."""

import argparse
import asyncio
import contextlib
import sqlite3
import sys
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import Field

from tailrace.analytics import exports
from tailrace.analytics.log import CREATION_OPTIONS, connect, scratch
from tailrace.analytics.output import count, print_stderr, replacing
from tailrace.analytics.selection import Selection, SelectionSettings
from tailrace.analytics.summary import Grouping, group_names, summarise, summary_columns
from tailrace.analytics.tables import request_line, summary_table
from tailrace.options.parsing import add_options, read_options
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import Topic


class MetricsSettings(SelectionSettings):
    follow: bool = Field(default=False, description="Print each request as it ends, until interrupted.")
    by: list[Grouping] = Field(
        default=[],
        description="Summarise by some of: model, version, route, key, user, api, status, error, engine, "
        "tier, batch, day, hour; total. By default a table is by model, and other formats have a row per "
        "request.",
    )
    format: Literal["table", "jsonl", "csv", "parquet"] | None = Field(
        default=None, description="The output format (default: from the suffix of --output, or a table)."
    )
    output: Path | None = Field(default=None, description="The file to write (default: standard output).")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, MetricsSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    settings = read_options(MetricsSettings, args)
    if settings.follow and (settings.by or settings.output or settings.until or settings.format == "parquet"):
        raise UserError("--follow prints without end, so it takes no --by, --until, --output or Parquet.")
    kind = exports.choose_format(settings.format, settings.output)
    if kind == "parquet" and str(settings.output or "-") == "-" and sys.stdout.isatty():
        raise UserError("Parquet is not text; name a file with --output.")
    with scratch() as db, replacing(settings.output) as file:
        asyncio.run((_follow if settings.follow else _report)(settings, kind, db, file))
    return 0


async def _follow(settings: MetricsSettings, kind: str, db: sqlite3.Connection, file: BinaryIO) -> None:
    async with (
        connect(settings, [Topic.METRICS]) as cluster,
        contextlib.aclosing(Selection(db, settings, replayed=True).follow(cluster)) as batches,
    ):
        await anext(batches)
        print_stderr(f"Following {cluster.names[Topic.METRICS]} {settings.filters()}".strip())
        file.write(exports.header(exports.RECORD_COLUMNS, kind))
        async for rows in batches:
            for row in rows:
                file.write(f"{request_line(row)}\n".encode() if kind == "table" else exports.line(row, kind))
            file.flush()


async def _report(settings: MetricsSettings, kind: str, db: sqlite3.Connection, file: BinaryIO) -> None:
    by = settings.by or (["model"] if kind == "table" else [])
    selection = Selection(db, settings, replayed=not by)
    async with connect(settings, [Topic.METRICS]) as cluster:
        await selection.load(cluster)
    if not by:
        exports.export(selection.rows(), exports.RECORD_COLUMNS, kind, file)
    elif kind != "table":
        exports.export(summarise(db, by), summary_columns(by), kind, file)
    else:
        groups = group_names(by)
        total = (dict.fromkeys(groups, "(all)") | row for row in summarise(db, []))
        lines = summary_table(chain(summarise(db, groups) if groups else [], total), groups)
        file.writelines(f"{line}\n".encode() for line in lines)
    file.flush()
    (requests,) = db.execute("SELECT count(*) FROM requests").fetchone()
    notes = [f"{count(requests, 'request')} {settings.filters()}".strip()]
    if kind == "table":
        notes.append("times are in ms")
    if selection.left_out_replayed:
        notes.append("replayed ones are left out")
    if selection.unreadable:
        notes.append(f"{count(selection.unreadable, 'unreadable record')} skipped")
    print_stderr("; ".join(notes) + ".")
