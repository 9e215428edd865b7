"""`tailrace requests`: lists what runs, waits and has ended, and cancels a request."""

import argparse
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from tailrace.administration import AdminSettings, ReportSettings, add_action, report, run_action, set_action
from tailrace.analytics.output import count, print_stderr, say
from tailrace.analytics.selection import Row
from tailrace.analytics.times import Time, show_time
from tailrace.gateway_client import GatewayClient, segment
from tailrace.options.parsing import flag
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.usage import RequestRow, Status

PAGE_SIZE = 1000
_LATEST_S = 1 << 34
_SHOWN = "started id team user model status code prompt_tokens completion_tokens cost duration_ms"
_EXPORTED = " ".join(name for name in RequestRow.model_fields if name not in _SHOWN.split())


class RequestsSettings(ReportSettings):
    team: str | None = Field(default=None, description="Only this team.")
    user: str | None = Field(default=None, description="Only this `user`.")
    model: str | None = Field(default=None, description="Only this served model name.")
    status: list[Status] = Field(
        default=[], description="Only some of: waiting, running, completed, cancelled, failed, refused."
    )
    since: Time = Field(default=None, description="Earliest request start: ISO 8601, or an age like 15m.")
    until: Time = Field(default=None, description="Only requests that began before this time.")
    limit: int = Field(default=100, ge=1, description="The most requests to list.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_action(parser, _list, RequestsSettings)
    add_action(parser.add_subparsers(metavar="[ACTION]"), "cancel ID", _cancel)


run = run_action


async def _list(gateway: GatewayClient, settings: RequestsSettings, _: argparse.Namespace) -> None:
    if settings.since is not None and settings.until is not None and settings.since >= settings.until:
        raise UserError("--since must be earlier than --until.")
    query: dict[str, Any] = settings.model_dump(
        include={"team", "user", "model", "status"}, exclude_defaults=True
    )
    # The filters are printed, since one may come from a variable that was meant for an engine.
    filters = [f"{flag(name)} {' '.join(one) if name == 'status' else one}" for name, one in query.items()]
    for name, ms in settings.model_dump(include={"since", "until"}, exclude_none=True).items():
        query[name] = datetime.fromtimestamp(min(max(ms / 1000, 0), _LATEST_S), UTC).isoformat()
        filters.append(f"{flag(name)} {show_time(ms)}")
    listed, more = 0, ""

    async def rows() -> AsyncIterator[Row]:
        nonlocal listed, more
        size = min(settings.limit + 1, PAGE_SIZE)
        async for row in gateway.items(f"{settings.view}/requests", limit=size, **query):
            if listed == settings.limit:
                more = "; raise --limit for older ones"
                return
            listed += 1
            yield row | {"started": show_time(row["started_at_ms"])}

    await report(settings, rows(), _SHOWN, _EXPORTED)
    print_stderr(" ".join([count(listed, "request"), *filters]) + f"{more}.")


async def _cancel(gateway: GatewayClient, _: AdminSettings, args: argparse.Namespace) -> None:
    """Cancel any team's stream or batch."""
    answer = await gateway.json("POST", f"/admin/requests/{segment(args.id)}/cancel")
    is_late = answer["status"] not in ("cancelling", "cancelled")
    say(f"{answer['id']} {'had already ended as' if is_late else 'is'} {answer['status']}.")
