"""A team's service accounts and their API keys."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table, delete, select, update

from tailrace_gateway.api.admin.common import PROJECT, Teams, listing_by_id, not_found, parse_query
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.teams import store
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.tables import api_keys, service_accounts
from tailrace_runtime.database.usage_rows import as_text
from tailrace_schemas.api import teams as api

_ACCOUNT, _KEY = "organization.project.service_account", "organization.project.api_key"


class KeysApi:
    def __init__(self, teams: Teams) -> None:
        self._teams = teams

    def operations(self) -> list[Operation]:
        accounts, keys = f"{PROJECT}/service_accounts", f"{PROJECT}/api_keys"
        account, key = f"{accounts}/{{id}}", f"{keys}/{{id}}"
        return [
            Operation(
                "POST", accounts, self.create_account, api.ServiceAccount, (api.ServiceAccountRequest,)
            ),
            Operation("GET", accounts, self.list_accounts, api.ServiceAccountList, query=api.ListQuery),
            Operation("GET", account, self.retrieve_account, api.ServiceAccount),
            Operation("POST", account, self.update_account, api.ServiceAccount, (api.ServiceAccountUpdate,)),
            Operation("DELETE", account, self.delete_account, api.Removed),
            Operation("POST", f"{account}/api_keys", self.create_key, api.NewKey, (api.KeyRequest,)),
            Operation("GET", keys, self.list_keys, api.ApiKeyList, query=api.KeysQuery),
            Operation("GET", key, self.retrieve_key, api.ApiKey),
            Operation("POST", key, self.update_key, api.ApiKey, (api.KeyRequest,)),
            Operation("DELETE", key, self.delete_key, api.Removed),
        ]

    async def create_account(self, request: ApiRequest) -> Outcome:
        """Create a service account, with a key whose secret is shown this once."""
        asked, team = await request.body.parse(api.ServiceAccountRequest), request.path["project_id"]

        def create(connection: Connection) -> dict[str, Any]:
            self._teams.find_changeable(connection, team)
            account = {"id": new_id("svc_"), "team": team, "name": asked.name, "created_at": now_s()}
            connection.execute(service_accounts.insert(), account)
            key = None if asked.create_service_account_only else _new_key(connection, account, asked)
            return _account(account) | {"api_key": key}

        return await self._teams.change(request, create, asked)

    async def list_accounts(self, request: ApiRequest) -> Outcome:
        """List a team's service accounts."""
        rows = await self._teams.database.read(self._rows, service_accounts, request.path["project_id"])
        return listing_by_id(list(map(_account, rows.values())), parse_query(api.ListQuery, request.query))

    async def retrieve_account(self, request: ApiRequest) -> Outcome:
        """Get a service account."""
        return _account(await self._teams.database.read(self._row, service_accounts, request))

    async def update_account(self, request: ApiRequest) -> Outcome:
        """Rename a service account."""
        asked = await request.body.parse(api.ServiceAccountUpdate)
        await self._update(request, service_accounts, asked, name=asked.name)
        return await self.retrieve_account(request)

    async def delete_account(self, request: ApiRequest) -> Outcome:
        """Delete a service account, and revoke its keys."""

        def remove(connection: Connection) -> None:
            account_id = self._row(connection, service_accounts, request)["id"]
            connection.execute(delete(api_keys).where(api_keys.c.account_id == account_id))
            connection.execute(delete(service_accounts).where(service_accounts.c.id == account_id))

        await self._teams.change(request, remove)
        return {"id": request.path["id"], "object": f"{_ACCOUNT}.deleted", "deleted": True}

    async def create_key(self, request: ApiRequest) -> Outcome:
        """Give a service account another key, as for a rotation. Its secret is shown this once."""
        asked = await request.body.parse(api.KeyRequest)

        def create(connection: Connection) -> dict[str, Any]:
            self._teams.find_changeable(connection, request.path["project_id"])
            return _new_key(connection, self._row(connection, service_accounts, request), asked)

        return await self._teams.change(request, create, asked)

    async def list_keys(self, request: ApiRequest) -> Outcome:
        """List a team's keys in the database, without their secrets."""
        query = parse_query(api.KeysQuery, request.query)
        keys = await self.keys_of(request.path["project_id"])
        return listing_by_id([key for key in keys if query.status in ("all", key["status"])], query)

    async def retrieve_key(self, request: ApiRequest) -> Outcome:
        """Get a key, without its secret."""
        for key in await self.keys_of(request.path["project_id"]):
            if key["id"] == request.path["id"]:
                return key
        raise not_found("api_key", request.path["id"])

    async def update_key(self, request: ApiRequest) -> Outcome:
        """Rename a key, or set when it expires."""
        asked = await request.body.parse(api.KeyRequest)
        expires_at = asked.expires_in_seconds and now_s() + asked.expires_in_seconds
        await self._update(request, api_keys, asked, name=asked.name, expires_at=expires_at)
        return await self.retrieve_key(request)

    async def delete_key(self, request: ApiRequest) -> Outcome:
        """Revoke a key. Every gateway refuses it within two seconds."""

        def remove(connection: Connection) -> None:
            connection.execute(
                delete(api_keys).where(api_keys.c.id == self._row(connection, api_keys, request)["id"])
            )

        await self._teams.change(request, remove)
        return {"id": request.path["id"], "object": f"{_KEY}.deleted", "deleted": True}

    async def keys_of(self, team: str) -> list[dict[str, Any]]:
        def read(connection: Connection) -> list[dict[str, Any]]:
            keys, accounts = (self._rows(connection, table, team) for table in (api_keys, service_accounts))
            return [
                _key(key, accounts[key["account_id"]])
                for key in keys.values()
                if key["account_id"] in accounts
            ]

        return await self._teams.database.read(read)

    async def _update(self, request: ApiRequest, table: Table, asked: Any, **values: Any) -> None:
        def save(connection: Connection) -> None:
            row = self._row(connection, table, request)
            changed = {name: row[name] if value is None else value for name, value in values.items()}
            connection.execute(update(table).where(table.c.id == row["id"]).values(changed))

        await self._teams.change(request, save, asked)

    def _rows(self, connection: Connection, table: Table, team: str) -> dict[str, dict[str, Any]]:
        self._teams.find(connection, team)
        return {
            row.id: row._asdict()
            for row in connection.execute(select(table).where(table.c.team == as_text(team)))
        }

    def _row(self, connection: Connection, table: Table, request: ApiRequest) -> dict[str, Any]:
        if row := self._rows(connection, table, request.path["project_id"]).get(request.path["id"]):
            return row
        raise not_found(table.name.removesuffix("s"), request.path["id"])


def _account(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "object": _ACCOUNT,
        "role": "member",
        **{name: row[name] for name in ("id", "name", "created_at")},
    }


def _new_key(connection: Connection, account: Mapping[str, Any], asked: api.KeyRequest) -> dict[str, Any]:
    row = store.add_key(connection, account, asked.name or account["name"], asked.expires_in_seconds)
    return {name: row.get(name) for name in api.NewKey.model_fields} | {"object": f"{_ACCOUNT}.api_key"}


def _key(row: Mapping[str, Any], account: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{name: row[name] for name in ("id", "name", "created_at", "expires_at")},
        "object": _KEY,
        "redacted_value": f"{store.KEY_PREFIX}...{row['ending']}",
        "owner": {"type": "service_account", "service_account": _account(account)},
        "owner_project_access": "active",
        "status": "inactive" if row["expires_at"] and row["expires_at"] <= now_s() else "active",
    }
