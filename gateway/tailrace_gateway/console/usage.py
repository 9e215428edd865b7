"""`/console/usage` and `/console/batches`: the limits and the queued work of the caller's key."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import select

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.sharing import SharedLimits, use_of
from tailrace_gateway.storage.batches import read_batches
from tailrace_gateway.storage.ids import as_cursor
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.tables import batches
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.api.teams import TeamSettings

MAX_BATCHES = 100


@dataclass(frozen=True)
class UsageView:
    keyring: Keyring
    # This is None without `--shared-limits`.
    shared_limits: SharedLimits | None
    queue: WorkQueue
    roster: Roster
    has_files: bool
    database: Database

    def describe(self, key_name: str | None) -> dict[str, Any]:
        allowance = self.keyring.allowance(key_name)
        own = use_of(allowance)
        uses = [own, *(self.shared_limits.elsewhere(key_name) if self.shared_limits else ())]
        return {
            "limits": allowance.limits.model_dump(include=set(TeamSettings.model_fields)),
            "is_shared": self.shared_limits is not None,
            **{name: sum(getattr(use, name) for use in uses) for name in ("running", "requests", "tokens")},
            "requests_left": max(int(own.requests_left), 0),
            "tokens_left": max(int(own.tokens_left), 0),
            "waiting": dict(self.queue.waiting(key_name)),
            "hearing": self.roster.is_connected,
            "has_dispatcher": self.queue.is_served,
            "has_files": self.has_files,
        }

    async def count_lines(self, key_name: str | None, batch_ids: list[str]) -> dict[str, dict[str, int]]:
        """Count how the lines of the key's own batches have ended. Any other id is left out."""
        if len(batch_ids) > MAX_BATCHES:
            raise ApiError(400, f"Ask for at most {MAX_BATCHES} batches.", param="id", code="invalid_value")
        query = select(batches).where(
            batches.c.owner == owner_digest(key_name), batches.c.id.in_([*map(as_cursor, batch_ids)])
        )
        return {row.batch.id: row.outcomes for row in await self.database.read(read_batches, query)}
