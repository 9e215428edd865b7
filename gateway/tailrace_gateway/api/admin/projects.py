"""`/v1/organization/projects`: teams, and their limits, models and budgets."""

import asyncio
from typing import Any

from sqlalchemy import Connection, Row, select, update

from tailrace_gateway.api.admin.common import PROJECT, Teams, listing_by_id, not_found, parse_query
from tailrace_gateway.api.common.errors import invalid, quoted
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.errors import ApiError
from tailrace_gateway.teams import store
from tailrace_gateway.teams.directory import POLL_INTERVAL_S, budget_key
from tailrace_runtime.clock import now_ms, now_s
from tailrace_runtime.database.budgets import month_of
from tailrace_runtime.database.tables import budgets, spending, teams
from tailrace_runtime.database.usage_rows import as_text
from tailrace_schemas.api import teams as api
from tailrace_schemas.api.base import MAX_INT32, Body
from tailrace_schemas.api.teams import TeamSettings
from tailrace_schemas.records.cluster import TEAMS_KEY

RATE_LIMIT_ID = "rl-all"
_RATES = {"max_requests_per_1_minute": "requests_per_minute", "max_tokens_per_1_minute": "tokens_per_minute"}


class ProjectsApi:
    def __init__(self, teams: Teams) -> None:
        self._teams = teams

    def operations(self) -> list[Operation]:
        projects, rates = "/v1/organization/projects", f"{PROJECT}/rate_limits"
        models, spend = f"{PROJECT}/model_permissions", f"{PROJECT}/spend_limit"
        return [
            Operation("POST", projects, self.create_project, api.Project, (api.ProjectRequest,)),
            Operation("GET", projects, self.list_projects, api.ProjectList, query=api.ProjectsQuery),
            Operation("GET", PROJECT, self.retrieve_project, api.Project),
            Operation("POST", PROJECT, self.update_project, api.Project, (api.ProjectUpdate,)),
            Operation("POST", f"{PROJECT}/archive", self.archive_project, api.Project),
            Operation("GET", rates, self.list_rate_limits, api.RateLimitList, query=api.ListQuery),
            Operation(
                "POST", f"{rates}/{{id}}", self.update_rate_limit, api.RateLimit, (api.RateLimitUpdate,)
            ),
            Operation("GET", models, self.retrieve_models, api.ModelPermissions),
            Operation(
                "POST", models, self.update_models, api.ModelPermissions, (api.ModelPermissionsUpdate,)
            ),
            Operation("DELETE", models, self.allow_all_models, api.Removed),
            Operation("GET", spend, self.retrieve_spend_limit, api.SpendLimit),
            Operation("POST", spend, self.update_spend_limit, api.SpendLimit, (api.SpendLimitUpdate,)),
            Operation("DELETE", spend, self.delete_spend_limit, api.Removed),
        ]

    async def create_project(self, request: ApiRequest) -> Outcome:
        """Create a team. From then on, every caller needs a key."""
        asked = await request.body.parse(api.ProjectRequest)
        name = asked.name
        if "/" in name or name != name.strip() or not name.strip(".") or not name.isprintable():
            raise invalid("name", "A team's name is printable text, without a slash or spaces around it.")

        def create(connection: Connection) -> None:
            if name in self._teams.keyring.file_teams or store.was_ever_used(connection, name):
                message = f"A team is or was named {quoted(name)}, and a name is never used again."
                raise ApiError(409, message, param="name", code="project_exists")
            store.save_team(connection, name, asked.settings or TeamSettings())

        await self._teams.directory.mark(TEAMS_KEY)
        await self._teams.change(request, create, asked)
        return await self.describe(name)

    async def list_projects(self, request: ApiRequest) -> Outcome:
        """List the teams of the database and of the keys file, with this month's spending."""
        query = parse_query(api.ProjectsQuery, request.query)
        found = await self._teams.database.read(self._read)
        return listing_by_id(
            [one for one in found if query.include_archived or not one["archived_at"]], query
        )

    async def retrieve_project(self, request: ApiRequest) -> Outcome:
        """Get a team."""
        return await self.describe(request.path["project_id"])

    async def update_project(self, request: ApiRequest) -> Outcome:
        """Change a team's `settings`."""
        asked = await request.body.parse(api.ProjectUpdate)
        if asked.name not in (None, request.path["project_id"]):
            raise invalid("name", "A team cannot be renamed, since its name is in its records and bills.")
        changes = asked.settings.model_dump(exclude_unset=True) if asked.settings else {}
        return await self._set(request, asked, changes)

    async def archive_project(self, request: ApiRequest) -> Outcome:
        """End a team for good. Its keys stop working, its queued work pauses, and its data stays."""
        name = request.path["project_id"]

        def archive(connection: Connection) -> None:
            self._teams.find_changeable(connection, name)
            connection.execute(update(teams).where(teams.c.name == name).values(archived_at=now_s()))

        await self._teams.change(request, archive)
        return await self.describe(name)

    async def list_rate_limits(self, request: ApiRequest) -> Outcome:
        """List a team's rate limit. There is one, for all models together."""
        project = await self.describe(request.path["project_id"])
        return listing_by_id([_rate_limit(project)], parse_query(api.ListQuery, request.query))

    async def update_rate_limit(self, request: ApiRequest) -> Outcome:
        """Set a team's requests and tokens per minute."""
        asked = await request.body.parse(api.RateLimitUpdate)
        if request.path["id"] != RATE_LIMIT_ID:
            raise not_found("rate_limit", request.path["id"])
        given = asked.model_dump(exclude_none=True)
        changes = {_RATES[name]: None if value == MAX_INT32 else value for name, value in given.items()}
        return _rate_limit(await self._set(request, asked, changes))

    async def retrieve_models(self, request: ApiRequest) -> Outcome:
        """Get the models that a team may use, or may not."""
        return _model_permissions(await self.describe(request.path["project_id"]))

    async def update_models(self, request: ApiRequest) -> Outcome:
        """Set the models that a team may use, or may not."""
        asked = await request.body.parse(api.ModelPermissionsUpdate)
        allowed, denied = (asked.model_ids, []) if asked.mode == "allow_list" else (None, asked.model_ids)
        return _model_permissions(
            await self._set(request, asked, {"models": allowed, "denied_models": denied})
        )

    async def allow_all_models(self, request: ApiRequest) -> Outcome:
        """Let a team use every model."""
        project = await self._set(request, None, {"models": None, "denied_models": []})
        return {"id": project["id"], "object": "project.model_permissions.deleted", "deleted": True}

    async def retrieve_spend_limit(self, request: ApiRequest) -> Outcome:
        """Get a team's monthly budget in money."""
        project = await self.describe(request.path["project_id"])
        if (cost := project["budget"]["cost"]) is None:
            raise ApiError(404, "This team has no spend limit.", code="spend_limit_not_found")
        status = "enforcing" if project["budget"]["spent_cost"] >= cost else "inactive"
        fixed = {"object": "project.spend_limit", "currency": "USD", "interval": "month"}
        return fixed | {"threshold_amount": round(cost * 100), "enforcement": {"status": status}}

    async def update_spend_limit(self, request: ApiRequest) -> Outcome:
        """Set a team's monthly budget in money. The team may be one of the keys file."""
        asked = await request.body.parse(api.SpendLimitUpdate)
        await self._set_cost(request, asked, asked.threshold_amount / 100)
        return await self.retrieve_spend_limit(request)

    async def delete_spend_limit(self, request: ApiRequest) -> Outcome:
        """Remove a team's budget in money."""
        await self._set_cost(request, None, None)
        return {"id": request.path["project_id"], "object": "project.spend_limit.deleted", "deleted": True}

    async def describe(self, name: str) -> dict[str, Any]:
        found = await self._teams.database.read(self._read)
        if project := next((one for one in found if one["id"] == name), None):
            return project
        raise not_found("project", name)

    async def _set(self, request: ApiRequest, asked: Body | None, changes: dict[str, Any]) -> dict[str, Any]:
        name = request.path["project_id"]

        def save(connection: Connection) -> None:
            settings = store.settings_of(self._teams.find_changeable(connection, name))
            store.save_team(connection, name, settings.model_copy(update=changes))

        await self._teams.change(request, save, asked)
        if changes.get("tokens_per_month"):
            await _until_gateways_know()
        return await self.describe(name)

    async def _set_cost(self, request: ApiRequest, asked: Body | None, cost: float | None) -> None:
        name = request.path["project_id"]

        def save(connection: Connection) -> None:
            self._teams.find(connection, name)
            store.set_budgets(connection, "cost", {name: cost})

        if cost is not None and name in self._teams.keyring.file_teams:
            await self._teams.directory.mark(budget_key(name))
        await self._teams.change(request, save, asked)
        if cost is not None:
            await _until_gateways_know()

    def _read(self, connection: Connection) -> list[dict[str, Any]]:
        keyring = self._teams.keyring
        limits = {row.team: row.cost for row in connection.execute(select(budgets))}
        this_month = select(spending).where(spending.c.month == month_of(now_ms()))
        spent = {row.team: (row.tokens, row.cost) for row in connection.execute(this_month)}
        rows: dict[str, Row[Any] | None] = dict.fromkeys(keyring.file_teams)
        rows |= {row.name: row for row in connection.execute(select(teams))}
        found = []
        for name, row in rows.items():
            settings = store.settings_of(row) if row else keyring.file_teams[name]
            tokens, cost = settings.tokens_per_month, limits.get(as_text(name))
            spent_tokens, spent_cost = spent.get(as_text(name), (0, 0))
            pairs = ((spent_tokens, tokens), (spent_cost, cost))
            budget = {
                "tokens": tokens,
                "cost": cost,
                "spent_tokens": spent_tokens,
                "spent_cost": round(spent_cost, 9),
            }
            project = {
                "id": name,
                "object": "organization.project",
                "name": name,
                "created_at": row.created_at if row else 0,
                "archived_at": row and row.archived_at,
                "status": "archived" if row and row.archived_at else "active",
                "source": "database" if row else "file",
                "can_log_in": name in keyring.names,
                "settings": settings.model_dump(include=set(TeamSettings.model_fields)),
                "budget": budget
                | {"is_spent": any(limit is not None and used >= limit for used, limit in pairs)},
            }
            found.append(project)
        return found


async def _until_gateways_know() -> None:
    """Nothing would stop a stream that began at a gateway which had yet to read the new budget."""
    await asyncio.sleep(2 * POLL_INTERVAL_S)


def _rate_limit(project: dict[str, Any]) -> dict[str, Any]:
    limits = {shown: project["settings"][name] or MAX_INT32 for shown, name in _RATES.items()}
    return {"id": RATE_LIMIT_ID, "object": "project.rate_limit", "model": "*", **limits}


def _model_permissions(project: dict[str, Any]) -> dict[str, Any]:
    allowed, denied = project["settings"]["models"], project["settings"]["denied_models"]
    if allowed is None:
        return {"object": "project.model_permissions", "mode": "deny_list", "model_ids": denied}
    models = [model for model in allowed if model not in denied]
    return {"object": "project.model_permissions", "mode": "allow_list", "model_ids": models}
