"""What `tailrace requests` and `tailrace teams` share: their keys, their actions and their reports."""

import argparse
import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr

from tailrace.analytics import exports
from tailrace.analytics.output import replacing
from tailrace.analytics.selection import Row
from tailrace.analytics.tables import ROWS_PER_PAGE, plain_table
from tailrace.gateway_client import ClientSettings, GatewayClient, connect
from tailrace.options.parsing import add_options, read_options
from tailrace_runtime.errors import UserError

Action = Callable[[GatewayClient, Any, argparse.Namespace], Awaitable[None]]
_NAMES = ("name", "id", "key_id", "team", "user", "model")


class AdminSettings(ClientSettings):
    admin_key: SecretStr | None = Field(
        default=None, description="The operator's secret. Without it, a team's API key shows that team."
    )

    @property
    def key(self) -> str | None:
        return self.admin_key.get_secret_value() if self.admin_key else super().key


class ReportSettings(AdminSettings):
    format: Literal["table", "jsonl", "csv"] | None = Field(
        default=None, description="The output format (default: from the suffix of --output, or a table)."
    )
    output: Path | None = Field(default=None, description="The file to write (default: standard output).")

    @property
    def view(self) -> str:
        return "/admin" if self.admin_key else "/team"


def set_action(parser: argparse.ArgumentParser, action: Action, model: type[AdminSettings]) -> None:
    add_options(parser, model)
    parser.set_defaults(action=action, settings_model=model)


def add_action(
    actions: Any, usage: str, action: Action, model: type[AdminSettings] = AdminSettings
) -> argparse.ArgumentParser:
    """Add a subcommand such as `revoke NAME KEY_ID`. Its help is the docstring of `action`."""
    name, *words = usage.split()
    # Without SUPPRESS, its defaults would replace the options that were given before its name.
    parser: argparse.ArgumentParser = actions.add_parser(
        name,
        help=action.__doc__,
        description=action.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for word in words:
        parser.add_argument(word.lower(), metavar=word)
    set_action(parser, action, model)
    return parser


def run_action(args: argparse.Namespace) -> int:
    settings = read_options(args.settings_model, args)
    # Bytes that are not UTF-8 arrive as surrogates. A URL would drop them, and a filter would match all.
    if any(re.search(r"[\udc80-\udcff]", getattr(args, name, None) or "") for name in _NAMES):
        raise UserError("An argument is not UTF-8 text.")
    if args.api_key and not args.admin_key:  # A flag beats a variable.
        settings = settings.model_copy(update={"admin_key": None})
    if not settings.admin_key and not isinstance(settings, ReportSettings):
        raise UserError("Only the operator may do this: give --admin-key, or set TAILRACE_ADMIN_KEY.")

    async def act() -> None:
        async with connect(settings) as gateway:
            await args.action(gateway, settings, args)

    asyncio.run(act())
    return 0


async def report(settings: ReportSettings, rows: AsyncIterator[Row], shown: str, exported: str = "") -> None:
    """Write rows as they come. A table has the `shown` columns, and other formats the `exported` ones too."""
    if not settings.format and settings.output and settings.output.suffix.lower() == ".parquet":
        raise UserError("This command writes no Parquet; name a .jsonl or .csv file.")
    kind = exports.choose_format(settings.format, settings.output)
    columns = (shown if kind == "table" else f"{shown} {exported}").split()
    with replacing(settings.output) as file:
        heading = exports.header(columns, kind)
        async for page in _pages(rows):
            if kind == "table":
                file.writelines(f"{line}\n".encode() for line in plain_table(page, columns))
            else:
                file.write(heading)
                file.writelines(exports.line({name: row[name] for name in columns}, kind) for row in page)
            heading = b""


async def _pages(rows: AsyncIterator[Row]) -> AsyncIterator[list[Row]]:
    """Yield at least one page, so that an empty report has its heading."""
    page: list[Row] = []
    async for row in rows:
        if len(page) == ROWS_PER_PAGE:
            yield page
            page = []
        page.append(row)
    yield page
