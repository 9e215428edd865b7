"""What is running, waiting and done. An operator sees all teams under `/admin`, and a team sees itself."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from tailrace_gateway.api.admin.common import Teams, listing, parse_query
from tailrace_gateway.api.admin.keys import KeysApi
from tailrace_gateway.api.admin.projects import ProjectsApi
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.errors import ApiError
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.storage.batches import read_batches
from tailrace_gateway.storage.work import team_of_work
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_gateway.teams.audit import newest_actions
from tailrace_gateway.teams.requests import count_open, newest_requests
from tailrace_gateway.teams.totals import BUCKET_MS, END_OF_TIME_MS, Range, read_totals
from tailrace_gateway.types import Caller
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.tables import batches
from tailrace_schemas.api import usage as api
from tailrace_schemas.api.teams import ListQuery, OwnTeam

MAX_LISTED_BATCHES = 200


@dataclass(frozen=True)
class ActivityApi:
    teams: Teams
    queue: WorkQueue
    catalog: ModelCatalog

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/admin/requests", self.list_requests, api.RequestList, query=api.RequestsQuery),
            Operation("GET", "/admin/usage", self.add_up_usage, api.Totals, query=api.TotalsQuery),
            Operation("GET", "/admin/queue", self.describe_queue, api.QueueState),
            Operation("GET", "/admin/audit", self.list_audit_log, api.AuditLog, query=ListQuery),
            Operation("GET", "/team", self.describe_own_team, OwnTeam),
            Operation(
                "GET", "/team/requests", self.list_own_requests, api.RequestList, query=api.RequestsQuery
            ),
            Operation("GET", "/team/usage", self.add_up_own_usage, api.Totals, query=api.TotalsQuery),
            Operation("GET", "/team/queue", self.describe_own_queue, api.QueueState),
        ]

    async def list_requests(self, request: ApiRequest) -> Outcome:
        """List every team's requests, the newest first. Refused and running ones are among them."""
        query = parse_query(api.RequestsQuery, request.query)
        chosen = _chosen(query, request.caller, query.status)
        return listing(
            await self.teams.database.read(newest_requests, chosen, query.after, query.limit + 1), query.limit
        )

    async def add_up_usage(self, request: ApiRequest) -> Outcome:
        """Add up the requests that have ended, with their tokens and costs."""
        query = parse_query(api.TotalsQuery, request.query)
        chosen, bucket_ms = (
            _chosen(query, request.caller),
            query.bucket_width and BUCKET_MS[query.bucket_width],
        )
        return {
            "data": await self.teams.database.read(
                read_totals, chosen, bucket_ms, [*dict.fromkeys(query.group_by)]
            )
        }

    async def describe_queue(self, request: ApiRequest) -> Outcome:
        """Show who runs, who waits and why, and the unfinished batches."""
        caller, database = request.caller, self.teams.database
        counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for team, model, status, number in await database.read(count_open):
            counts[team, model][status] += number
        for backlog in (one for beat in self.queue.dispatchers for one in beat.backlog):
            counts[backlog.key_name or "", backlog.model]["queued"] += backlog.requests
        unfinished = await database.read(self._unfinished_batches, caller)
        for batch in unfinished if not self.queue.is_served else ():
            counts[batch["team"] or "", ""]["queued"] += max(batch["requests"] - batch["done"], 1)
        rows = [
            {"team": team or None, "model": model or None, "why": self._why_waiting(team or None, model, own)}
            | {name: own[name] for name in ("running", "waiting", "queued")}
            for (team, model), own in sorted(counts.items())
            if caller.is_operator or team == (caller.key_name or "")
        ]
        return {"data": rows, "batches": unfinished}

    async def list_audit_log(self, request: ApiRequest) -> Outcome:
        """List what operators have changed, cancelled and read, the newest first."""
        query = parse_query(ListQuery, request.query)
        return listing(
            await self.teams.database.read(newest_actions, query.after, query.limit + 1), query.limit
        )

    async def describe_own_team(self, request: ApiRequest) -> Outcome:
        """Get the caller's team: its limits, its budget and its keys, without their secrets."""
        if (team := request.caller.key_name) is None:
            return {"team": None, "api_keys": []}
        return {
            "team": await ProjectsApi(self.teams).describe(team),
            "api_keys": await KeysApi(self.teams).keys_of(team),
        }

    async def list_own_requests(self, request: ApiRequest) -> Outcome:
        """List the requests of the caller's team, the newest first."""
        return await self.list_requests(request)

    async def add_up_own_usage(self, request: ApiRequest) -> Outcome:
        """Add up the usage and the costs of the caller's team."""
        return await self.add_up_usage(request)

    async def describe_own_queue(self, request: ApiRequest) -> Outcome:
        """Show what of the caller's team runs and waits, and why."""
        return await self.describe_queue(request)

    def _why_waiting(self, team: str | None, model: str, counts: Counter[str]) -> str | None:
        if not counts["waiting"] and counts["queued"] <= counts["running"]:
            return None
        keyring = self.teams.keyring
        limits = keyring.allowance(team).limits
        is_limited = limits.max_concurrent_requests or limits.tokens_per_minute or limits.requests_per_minute
        reasons = {
            "no_key": keyring.lacks_key(team),
            "budget_spent": self.teams.directory.is_spent(team),
            "no_engine": model and not self.catalog.is_served(model),
            "no_dispatcher": not model and not self.queue.is_served,
            # A dispatcher keeps spare requests at the engines, unless the team's own limits hold it back.
            "rate_limit": is_limited and not counts["waiting"],
        }
        return next((reason for reason, holds in reasons.items() if holds), "engines_busy")

    def _unfinished_batches(self, connection: Connection, caller: Caller) -> list[dict[str, Any]]:
        query = select(batches).where(~batches.c.has_ended).order_by(batches.c.id).limit(MAX_LISTED_BATCHES)
        if not caller.is_operator:
            query = query.where(batches.c.owner == owner_digest(caller.key_name))
        return [
            {
                "id": row.batch.id,
                "team": team_of_work(connection, row.batch.id),
                "created_at": row.batch.created_at,
                "requests": row.state.counts.get("total", row.batch.requests),
                "done": sum(row.outcomes.values()),
                "is_cancelling": row.cancelled_at is not None,
            }
            for row in read_batches(connection, query)
        ]


def _chosen(query: api.Selection, caller: Caller, statuses: Collection[str] = ()) -> Range:
    filters: dict[str, Collection[Any]] = {
        name: [value] for name in ("team", "user", "model") if (value := getattr(query, name))
    }
    if not caller.is_operator:
        if query.team not in (None, caller.key_name):
            raise ApiError(403, "A team sees only its own requests.", param="team", code="operator_only")
        filters["team"] = [caller.key_name or ""]
    if statuses:
        filters["status"] = statuses
    since_ms = int(query.since.timestamp() * 1000) if query.since else 0
    return Range(since_ms, int(query.until.timestamp() * 1000) if query.until else END_OF_TIME_MS, filters)
