"""What the routes about teams share."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel
from sqlalchemy import Connection, Row

from tailrace_gateway.api.common.errors import quoted
from tailrace_gateway.api.common.operations import ApiRequest
from tailrace_gateway.api.common.validation import M, parse
from tailrace_gateway.api.common.wire import page
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.teams import store
from tailrace_gateway.teams.audit import log_action
from tailrace_gateway.teams.directory import Directory
from tailrace_runtime.database.database import Database
from tailrace_schemas.api.teams import ListQuery

T = TypeVar("T")
# By default, a part of a path could have no braces.
PROJECT = "/v1/organization/projects/{project_id:[^/]+}"


def parse_query(model: type[M], query: Mapping[str, str]) -> M:
    """A list may be given as `name=a&name=b`, or with `name[]`, as OpenAI's SDK does."""
    fields: dict[str, Any] = {}
    for written, value in query.items():
        field = model.model_fields.get(name := written.removesuffix("[]"))
        if field is None:
            raise ApiError(
                400, f"There is no parameter {quoted(name)}.", param=name[:64], code="unknown_parameter"
            )
        fields[name] = [*fields.get(name, ()), value] if get_origin(field.annotation) is list else value
    return parse(model, fields)


def listing(rows: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """`rows` has more than `limit` items if another page follows."""
    return {"object": "list", **page(rows[:limit], len(rows) > limit)}


def listing_by_id(rows: list[dict[str, Any]], query: ListQuery) -> dict[str, Any]:
    later = [row for row in rows if query.after is None or row["id"] > query.after]
    return listing(sorted(later, key=lambda row: row["id"]), query.limit)


def not_found(kind: str, name: str) -> ApiError:
    return ApiError(404, f"There is no {kind.replace('_', ' ')} {quoted(name)}.", code=f"{kind}_not_found")


@dataclass(frozen=True)
class Teams:
    database: Database
    keyring: Keyring
    directory: Directory

    async def change(
        self, request: ApiRequest, work: Callable[[Connection], T], asked: BaseModel | None = None
    ) -> T:
        """Make a change and log it, in one transaction. This gateway applies it before it answers."""

        def logged(connection: Connection) -> T:
            store.begin_change(connection)
            result = work(connection)
            log_action(connection, request.action, asked.model_dump(exclude_unset=True) if asked else {})
            return result

        result = await self.database.write(logged)
        # The change has been made, and the answer may have a secret that is shown only once.
        with contextlib.suppress(ApiError):
            await self.directory.refresh()
        return result

    def find(self, connection: Connection, name: str) -> Row[Any] | None:
        """Return a team's row, or None for a team of the keys file."""
        if (row := store.find_team(connection, name)) or name in self.keyring.file_teams:
            return row
        raise not_found("project", name)

    def find_changeable(self, connection: Connection, name: str) -> Row[Any]:
        if (row := self.find(connection, name)) is None:
            message = f"The team {quoted(name)} comes from the keys file or --api-key, so change it there."
            raise ApiError(409, message, code="project_in_file")
        if row.archived_at:
            raise ApiError(409, f"The team {quoted(name)} is archived.", code="project_archived")
        return row
