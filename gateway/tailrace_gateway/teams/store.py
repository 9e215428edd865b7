"""Reads and changes the teams in the database. Each function is part of a transaction."""

import math
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, delete, exists, select, update

from tailrace_gateway.limits.keys import Key
from tailrace_gateway.limits.keys_file import key_hash
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.teams.prices import PriceEntry
from tailrace_runtime.clock import now_s
from tailrace_runtime.database import tables
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.statements import upsert
from tailrace_runtime.database.tables import api_keys, budgets, prices, teams, teams_version
from tailrace_runtime.database.usage_rows import as_text
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.api.teams import TeamSettings

KEY_PREFIX = "sk-tr-"


class Stored(NamedTuple):
    version: str
    # An archived team has no settings.
    teams: dict[str, TeamSettings | None]
    keys: dict[bytes, Key]
    prices: dict[str, PriceEntry]


def read_if_changed(connection: Connection, known_version: str | None) -> Stored | None:
    """The version is read first. So a change that comes in between is read again next time."""
    version: str = connection.execute(select(teams_version.c.token)).scalar_one()
    if version == known_version:
        return None
    keys = connection.execute(select(api_keys)).all()
    return Stored(
        version,
        {
            row.name: None if row.archived_at else settings_of(row)
            for row in connection.execute(select(teams))
        },
        {bytes.fromhex(row.hash): Key(row.team, row.id, row.expires_at or math.inf) for row in keys},
        {row.model: PriceEntry(**loads(row.price)) for row in connection.execute(select(prices))},
    )


def begin_change(connection: Connection) -> None:
    """Give the teams a new version. The lock on its row also makes changes take turns."""
    connection.execute(update(teams_version).values(token=secrets.token_hex(8)))


def settings_of(row: Row[Any]) -> TeamSettings:
    """Leave out any setting that a newer release has added."""
    fields = loads(row.settings)
    return TeamSettings(**{name: fields[name] for name in fields.keys() & TeamSettings.model_fields.keys()})


def find_team(connection: Connection, name: str) -> Row[Any] | None:
    return connection.execute(select(teams).where(teams.c.name == as_text(name))).first()


def was_ever_used(connection: Connection, name: str) -> bool:
    """Return whether a team of this name has existed, in the database or in a keys file."""
    owned = (tables.streams, tables.files, tables.batches)
    conditions = [table.c.owner == owner_digest(name) for table in owned]
    conditions += [teams.c.name == name, budgets.c.team == name, tables.spending.c.team == name]
    queries: list[Select[Any]] = [select(exists().where(condition)) for condition in conditions]
    return any(connection.scalar(query) for query in queries)


def save_team(connection: Connection, name: str, settings: TeamSettings) -> None:
    row = {"name": name, "created_at": now_s(), "settings": encode(settings)}
    connection.execute(upsert(connection, teams, ["settings"]), row)
    set_budgets(connection, "tokens", {name: settings.tokens_per_month})


def set_budgets(connection: Connection, unit: str, limits: Mapping[str, float | None]) -> None:
    if rows := [{"team": as_text(team), unit: limits[team]} for team in sorted(limits)]:
        connection.execute(upsert(connection, budgets, [unit]), rows)


def add_key(
    connection: Connection, account: Mapping[str, Any], name: str, lifetime_s: int | None
) -> dict[str, Any]:
    """Make a key for a service account. Return its row, and its secret as `value`."""
    secret = KEY_PREFIX + secrets.token_urlsafe(32)
    row = {
        "id": new_id("key_"),
        "team": account["team"],
        "account_id": account["id"],
        "name": name,
        "hash": key_hash(secret).hex(),
        "ending": secret[-4:],
        "created_at": now_s(),
        "expires_at": lifetime_s and now_s() + lifetime_s,
    }
    connection.execute(api_keys.insert(), row)
    return row | {"value": secret}


def publish_files(
    connection: Connection, token_budgets: Mapping[str, int | None], new_prices: dict[str, PriceEntry] | None
) -> None:
    """Store what workers and dispatchers need of a gateway's keys file and prices file."""
    begin_change(connection)
    stored = set(connection.scalars(select(teams.c.name)))
    set_budgets(connection, "tokens", {name: token_budgets[name] for name in token_budgets.keys() - stored})
    if new_prices is not None:
        connection.execute(delete(prices))
        for model, entry in new_prices.items():
            connection.execute(prices.insert(), {"model": as_text(model), "price": encode(entry)})
