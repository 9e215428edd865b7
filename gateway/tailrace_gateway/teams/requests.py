"""Finds, erases and expires the rows of `usage`."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, exists, func, select, tuple_, update

from tailrace_gateway.errors import ApiError
from tailrace_gateway.teams.totals import Range
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.statements import PAGE_ROWS
from tailrace_runtime.database.tables import usage, user_names
from tailrace_runtime.database.usage_rows import IS_OPEN, as_text
from tailrace_runtime.kafka.topics import HOUR_MS
from tailrace_schemas.api.usage import RequestRow
from tailrace_schemas.records.tokens import RECORDS_LOST

SHORTEST_RETENTION_MS = 72 * HOUR_MS
_SHOWN = select(
    *(column for column in usage.columns if column.name in RequestRow.model_fields),
    usage.c.started_ms.label("started_at_ms"),
    user_names.c.name.label("user"),
).outerjoin(user_names, user_names.c.digest == usage.c.user_digest)


def newest_requests(
    connection: Connection, chosen: Range, after: str | None, limit: int
) -> list[dict[str, Any]]:
    query = _SHOWN.where(*chosen.conditions(usage))
    if after:
        same_team = chosen._replace(
            filters={name: chosen.filters[name] for name in {"team"} & chosen.filters.keys()}
        )
        last = select(usage.c.started_ms).where(usage.c.id == as_text(after), *same_team.conditions(usage))
        if (started_ms := connection.scalar(last)) is None:
            raise ApiError(
                400, "`after` is not the id of a listed request.", param="after", code="invalid_value"
            )
        query = query.where(usage.c.started_ms <= started_ms)
        query = query.where(tuple_(usage.c.started_ms, usage.c.id) < (started_ms, after))
    return _shown(connection, query.order_by(usage.c.started_ms.desc(), usage.c.id.desc()).limit(limit))


def find_request(connection: Connection, request_id: str) -> dict[str, Any] | None:
    return next(iter(_shown(connection, _SHOWN.where(usage.c.id == as_text(request_id)))), None)


def count_open(connection: Connection) -> list[Any]:
    """Return the team, the model, the status and the number of open requests."""
    groups = (usage.c.team, usage.c.model, usage.c.status)
    return list(connection.execute(select(*groups, func.count()).where(IS_OPEN).group_by(*groups)))


def forget_users(connection: Connection, which: ColumnElement[bool]) -> int:
    """Take the users out of some of these rows, and return how many. The counts stay for the bill."""
    rows = connection.execute(
        select(usage.c.id, usage.c.user_digest)
        .where(which, usage.c.user_digest.is_not(None))
        .limit(PAGE_ROWS)
    ).all()
    for row in sorted(rows):
        connection.execute(update(usage).where(usage.c.id == row.id).values(user_digest=None))
    _drop_unused_names(connection, {row.user_digest for row in rows})
    return len(rows)


def teams_among(connection: Connection, owners: Collection[str]) -> list[str]:
    """Return the names of the teams that have these digests."""
    return [
        team for team in connection.scalars(select(usage.c.team).distinct()) if owner_digest(team) in owners
    ]


def expire_usage(connection: Connection, retention_ms: float) -> int:
    """Remove some old rows. A row must outlive any repeat of its metrics record, which would count again."""
    before_ms = int(now_ms() - max(retention_ms, SHORTEST_RETENTION_MS))
    # Kafka has lost these streams' metrics records, and their rows would hold budget for ever.
    lost = {"status": "failed", "code": RECORDS_LOST.code, "message": RECORDS_LOST.message}
    connection.execute(update(usage).where(IS_OPEN, usage.c.expires_ms < int(now_ms())).values(lost))
    old = select(usage.c.id).where(usage.c.started_ms < before_ms, ~IS_OPEN).limit(PAGE_ROWS)
    users = list(connection.scalars(delete(usage).where(usage.c.id.in_(old)).returning(usage.c.user_digest)))
    _drop_unused_names(connection, set(filter(None, users)))
    return len(users)


def _drop_unused_names(connection: Connection, digests: Collection[str]) -> None:
    is_used = exists().where(usage.c.user_digest == user_names.c.digest)
    connection.execute(delete(user_names).where(user_names.c.digest.in_(digests), ~is_used))


def _shown(connection: Connection, query: Any) -> list[dict[str, Any]]:
    rows = connection.execute(query).mappings()
    return [
        {name: None if row[name] == "" else row[name] for name in RequestRow.model_fields} for row in rows
    ]
