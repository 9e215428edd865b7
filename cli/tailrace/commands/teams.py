"""`tailrace teams`: teams, their keys and limits, and what they have spent."""

import argparse
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from pydantic import Field

from tailrace.administration import AdminSettings, ReportSettings, add_action, report, run_action, set_action
from tailrace.analytics.output import count, print_stderr, say
from tailrace.analytics.selection import Row
from tailrace.analytics.tables import dollars
from tailrace.analytics.times import parse_duration, show_time
from tailrace.gateway_client import GatewayClient, segment
from tailrace.options.team_limits import add_limits, read_limits
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.base import MAX_INT32

PROJECTS = "/v1/organization/projects"
# The service account that owns the keys which this command makes.
ACCOUNT = "default"


class BillSettings(ReportSettings):
    month: str | None = Field(default=None, description="Such as 2027-01, in UTC (default: this month).")
    by: Literal["model", "user"] = Field(default="model", description="What divides a team's rows.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_action(parser, _list, ReportSettings)
    actions = parser.add_subparsers(metavar="[ACTION]")
    add_limits(add_action(actions, "create NAME", _create))
    add_limits(add_action(actions, "set NAME", _set))
    add_action(actions, "archive NAME", _archive)
    add_action(actions, "keys NAME", _keys, ReportSettings)
    add_action(actions, "add-key NAME", _add_key).add_argument(
        "--expires", metavar="DURATION", default=None, help="Such as 12h or 30d (default: never)."
    )
    add_action(actions, "revoke NAME KEY_ID", _revoke)
    add_action(actions, "bill", _bill, BillSettings)


run = run_action


async def _list(gateway: GatewayClient, settings: ReportSettings, _: argparse.Namespace) -> None:
    async def rows() -> AsyncIterator[Row]:
        if settings.admin_key:
            async for team in gateway.items(PROJECTS, limit=1000, include_archived="true"):
                yield _team_row(team)
        elif own := (await gateway.json("GET", "/team"))["team"]:
            yield _team_row(own)

    await report(settings, rows(), "team status source cost budget tokens tokens_per_month", "settings")


def _team_row(team: Row) -> Row:
    budget = team["budget"]
    problems = {
        "archived": team["archived_at"],
        "spent": budget["is_spent"],
        "no_key": not team["can_log_in"],
    }
    return team | {
        "team": team["name"],
        "status": next((name for name, holds in problems.items() if holds), "active"),
        "cost": budget["spent_cost"],
        "budget": budget["cost"],
        "tokens": budget["spent_tokens"],
        "tokens_per_month": budget["tokens"],
    }


async def _create(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """Make a team and its first key, and print the secret."""
    limits = read_limits(args)
    cents = limits.pop("budget", None)
    await gateway.json("POST", PROJECTS, json={"name": args.name, "settings": limits})
    try:
        # The key comes last, so that a failure leaves no way to spend without a budget.
        if cents is not None:
            await _set_budget(gateway, args.name, cents)
        await _make_key(gateway, args.name)
    except UserError as error:
        raise UserError(f"{error} The team was made: finish it with `set` and `add-key`.") from None


async def _set(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """Change a team's budget or limits."""
    if not (limits := read_limits(args)):
        raise UserError("Name something to change, such as --budget 500.")
    # A team of the keys file takes a budget in money, but no other change.
    if settings := {name: value for name, value in limits.items() if name != "budget"}:
        await gateway.json("POST", _path(args.name), json={"settings": settings})
    if "budget" in limits:
        await _set_budget(gateway, args.name, limits["budget"])
    print_stderr(f"Changed the team {args.name}.")


async def _archive(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """End a team for good. Its keys stop working, its data stays, and its name is never used again."""
    await gateway.json("POST", f"{_path(args.name)}/archive")
    print_stderr(f"Archived the team {args.name}.")


async def _keys(gateway: GatewayClient, settings: ReportSettings, args: argparse.Namespace) -> None:
    """List a team's keys in the database, without their secrets."""

    async def rows() -> AsyncIterator[Row]:
        if settings.admin_key:
            keys = [key async for key in gateway.items(f"{_path(args.name)}/api_keys", limit=1000)]
        elif (own := await gateway.json("GET", "/team"))["team"] and own["team"]["name"] == args.name:
            keys = own["api_keys"]
        else:
            raise UserError(f"The API key is not one of the team {args.name!r}. Give --admin-key.")
        for key in keys:
            times = {
                name: (s := key[f"{name}_at"]) and show_time(s * 1000) for name in ("created", "expires")
            }
            yield key | times | {"key": key["redacted_value"]}

    await report(settings, rows(), "id name key status created expires")


async def _add_key(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """Give a team another key, and print the secret."""
    seconds = None if args.expires is None else round(parse_duration(args.expires) or 0)
    if seconds is not None and not 1 <= seconds <= MAX_INT32:
        raise UserError(
            f"--expires: {args.expires!r} is not a duration such as 12h or 30d, of up to 68 years."
        )
    await _make_key(gateway, args.name, expires_in_seconds=seconds)


async def _revoke(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """Revoke a key, by the id that `keys` shows."""
    await gateway.json("DELETE", f"{_path(args.name)}/api_keys/{segment(args.key_id)}")
    print_stderr(f"Revoked the key {args.key_id}.")


async def _bill(gateway: GatewayClient, settings: BillSettings, _: argparse.Namespace) -> None:
    """Print a month's requests, tokens and costs, for each team and model."""
    month = settings.month or f"{datetime.now(UTC):%Y-%m}"
    try:
        since = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
        until = (since + timedelta(days=31)).replace(day=1)
    except (ValueError, OverflowError):
        raise UserError(f"--month: {month!r} is not a month such as 2027-01.") from None
    query = {"since": since.isoformat(), "until": until.isoformat(), "group_by": ["team", settings.by]}
    sums: Counter[str] = Counter()

    async def rows() -> AsyncIterator[Row]:
        for row in (await gateway.json("GET", f"{settings.view}/usage", params=query))["data"]:
            sums.update({name: row[name] for name in ("requests", "unpriced", "cost")})
            yield row

    counts = "requests unpriced prompt_tokens cached_tokens completion_tokens"
    await report(settings, rows(), f"team {settings.by} {counts} cost")
    print_stderr(f"{count(sums['requests'], 'request')} in {month} (UTC) cost ${dollars(sums['cost'])}.")
    if sums["unpriced"]:
        print_stderr(f"That leaves out {count(sums['unpriced'], 'request')} whose model had no price.")


async def _set_budget(gateway: GatewayClient, team: str, cents: int | None) -> None:
    method, body = ("DELETE", None) if cents is None else ("POST", {"threshold_amount": cents})
    await gateway.json(method, f"{_path(team)}/spend_limit", json=body)


async def _make_key(gateway: GatewayClient, team: str, **fields: Any) -> None:
    """Print only the secret to standard output, so that a script can keep it."""
    accounts = f"{_path(team)}/service_accounts"
    if found := [one async for one in gateway.items(accounts, limit=1000) if one["name"] == ACCOUNT]:
        key = await gateway.json("POST", f"{accounts}/{found[0]['id']}/api_keys", json=fields)
    else:
        key = (await gateway.json("POST", accounts, json={"name": ACCOUNT, **fields}))["api_key"]
    print_stderr(f"The team {team} has the new key {key['id']}. Its secret is shown only this once:")
    say(key["value"])


def _path(team: str) -> str:
    return f"{PROJECTS}/{segment(team)}"
