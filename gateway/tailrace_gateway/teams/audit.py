"""The log of what operators change, cancel and read. What cannot be logged is not done."""

import time
from collections.abc import Mapping
from typing import Any

from cachetools import TTLCache
from sqlalchemy import Connection, select

from tailrace_gateway.storage.ids import as_cursor, id_time_ms, new_id
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import user_digests
from tailrace_runtime.database.tables import audit
from tailrace_runtime.database.usage_rows import as_text
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import encode

# A page that polls would fill the log, so the same read is logged once in this time.
REPEAT_S = 60
_NAMING_USERS = ("user", "user_ids", "user_ids[]")


class ReadLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._recent: TTLCache[str, None] = TTLCache(4096, REPEAT_S, time.monotonic)

    async def note(self, path: str, query: Mapping[str, str]) -> None:
        """Users are logged as digests, since their names must be erasable."""
        details: dict[str, list[str]] = {}
        for name, value in query.items():
            shown = user_digests([value]) if name in _NAMING_USERS else [as_text(value)]
            details.setdefault(as_text(name), []).extend(shown)
        if (key := repr((path, details))) not in self._recent:
            await self._database.write(log_action, f"GET {path}", details)
            self._recent[key] = None


def log_action(connection: Connection, action: str, details: Mapping[str, Any]) -> None:
    connection.execute(
        audit.insert(), {"id": new_id("audit_"), "action": as_text(action), "details": encode(details)}
    )


def newest_actions(connection: Connection, after: str | None, limit: int) -> list[dict[str, Any]]:
    query = select(audit).where(audit.c.id < as_cursor(after)) if after else select(audit)
    return [
        {"id": row.id, "at_ms": id_time_ms(row.id), "action": row.action, "details": loads(row.details)}
        for row in connection.execute(query.order_by(audit.c.id.desc()).limit(limit))
    ]
