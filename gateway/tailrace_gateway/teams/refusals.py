"""Lists the requests that a gateway has refused. A flood of like refusals is counted in one row."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from sqlalchemy import Connection

from tailrace_gateway.errors import ApiError
from tailrace_gateway.storage.ids import new_id
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.statements import pages, upsert
from tailrace_runtime.database.tables import usage
from tailrace_runtime.database.usage_rows import UsageRow, usage_row, with_names_stored
from tailrace_runtime.events import MAX_KEPT_MESSAGE, without_quotations
from tailrace_schemas.api.base import MAX_LABEL_LENGTH
from tailrace_schemas.records.tokens import BUDGET_REFUSALS

WRITE_INTERVAL_S = 0.5
# In each minute, a team gets this many rows for each code. The last of them counts all further refusals.
ROWS_PER_MINUTE = 20
MAX_UNWRITTEN_ROWS = 10_000
MAX_MODEL_LENGTH = 200
# These errors quote only names of limits, models and ids.
_WITHOUT_PROMPT_TEXT = (401, 403, 404, 413, 429, 503)


class Refusals:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[str, UsageRow] = {}
        self._minute = 0
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._last_rows: dict[tuple[Any, ...], UsageRow] = {}

    def add(self, error: ApiError, caller: Caller, route: str, model: str | None, user: str | None) -> None:
        if (minute := int(now_ms() // 60_000)) != self._minute:
            self._minute, self._counts, self._last_rows = minute, Counter(), {}
        has_stream = _has_stream(error)
        kind = caller.key_name, error.status, error.code, has_stream
        self._counts[kind] += 1
        if self._counts[kind] <= ROWS_PER_MINUTE:
            self._last_rows[kind] = _row(error, caller, route, model, user)
        elif has_stream:
            return
        else:
            self._last_rows[kind] = self._last_rows[kind] | {
                "requests": self._last_rows[kind]["requests"] + 1
            }
        if len(self._unwritten) < MAX_UNWRITTEN_ROWS:
            self._unwritten[self._last_rows[kind]["id"]] = self._last_rows[kind]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_INTERVAL_S)
            await self.flush()

    async def flush(self) -> None:
        with contextlib.suppress(ApiError):
            for page in pages(list(self._unwritten.values())):
                await self._database.write(_write, page)
                for row in page:
                    if self._unwritten.get(row["id"]) is row:
                        del self._unwritten[row["id"]]


def _has_stream(error: ApiError) -> bool:
    return error.stream_id is not None and error.code not in BUDGET_REFUSALS


def _row(error: ApiError, caller: Caller, route: str, model: str | None, user: str | None) -> UsageRow:
    """A failed stream gets a row too, in case it never reached Kafka. Its metrics record replaces that."""
    has_stream, is_safe = _has_stream(error), error.status in _WITHOUT_PROMPT_TEXT
    return usage_row(
        id=error.stream_id if has_stream else new_id("refusal_"),
        team=caller.key_name,
        status="failed" if has_stream else "refused",
        started_ms=int(caller.arrived_ms),
        duration_ms=round(now_ms() - caller.arrived_ms, 3),
        code=error.code or str(error.status),
        message=error.message[:MAX_KEPT_MESSAGE] if is_safe else without_quotations(error.message),
        model=model and model[:MAX_MODEL_LENGTH],
        api=route,
        key_id=caller.key_id,
        user=(caller.user or user or "")[:MAX_LABEL_LENGTH],
        x_request_id=caller.request_id,
    )


def _write(connection: Connection, rows: list[UsageRow]) -> None:
    statement = upsert(connection, usage, ["requests"], where=usage.c.status == "refused")
    connection.execute(statement, with_names_stored(connection, rows))
