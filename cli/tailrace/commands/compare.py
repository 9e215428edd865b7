"""`tailrace compare`: two models side by side, on the requests that were mirrored from one to the other."""

import argparse
import asyncio
import sqlite3

from tailrace.analytics.comparison import Comparison
from tailrace.analytics.log import CREATION_OPTIONS, connect, scratch
from tailrace.analytics.output import count, printable, say
from tailrace.analytics.selection import RangeSettings, Selection, SelectionSettings
from tailrace.analytics.tables import aligned
from tailrace.options.parsing import add_options, read_options
from tailrace_gateway.types import Target
from tailrace_runtime.errors import UserError
from tailrace_runtime.kafka.topics import Topic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs=2, metavar="MODEL", help="A served name, or NAME@VERSION.")
    add_options(parser, RangeSettings, skip=CREATION_OPTIONS)


def run(args: argparse.Namespace) -> int:
    try:
        first, second = map(Target.parse, args.models)
    except ValueError as error:
        raise UserError(f"{error}.") from None
    if first.includes(*second) or second.includes(*first):
        raise UserError("Name two models, or two versions as NAME@VERSION.")
    settings = SelectionSettings(**read_options(RangeSettings, args).model_dump(exclude_unset=True))
    with scratch() as db:
        asyncio.run(_load(db, settings))
        comparison = Comparison(db, first, second)
        if not comparison.pairs:
            raise UserError(
                f"No request was mirrored between {first} and {second}. {printable(_mirrored(db))}"
            )
        heading = [count(comparison.pairs, "pair"), str(first), str(second)]
        for line in aligned([heading, *comparison.rows()], [0]):
            say(line)
        equal, calling = comparison.equal_calls()
        if calling:
            say(f"The tool calls are equal in {equal:,} of the {count(calling, 'pair')} with any.")
    return 0


async def _load(db: sqlite3.Connection, settings: SelectionSettings) -> None:
    async with connect(settings, [Topic.METRICS]) as cluster:
        await Selection(db, settings, replayed=False).load(cluster)


def _mirrored(db: sqlite3.Connection) -> str:
    """Name the models that could be compared."""
    query = """
        SELECT original.model, original.model_version, copy.model, copy.model_version
        FROM requests copy JOIN requests original ON original.request_id = copy.mirror_of
        GROUP BY 1, 2, 3, 4 ORDER BY count(*) DESC LIMIT 5
    """
    pairs = [f"{Target(*row[:2])} with {Target(*row[2:])}" for row in db.execute(query)]
    return (
        f"This range has pairs of {'; '.join(pairs)}."
        if pairs
        else "Give a route a `mirror`, or widen --since."
    )
