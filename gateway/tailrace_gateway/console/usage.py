"""`/console/usage`: the usage and the queued work of the caller's key."""

from dataclasses import dataclass
from typing import Any

from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.sharing import SharedLimits, use_of
from tailrace_gateway.streams.queue import WorkQueue
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.api.teams import TeamSettings


@dataclass(frozen=True)
class UsageView:
    keyring: Keyring
    # This is None without `--shared-limits`.
    shared_limits: SharedLimits | None
    queue: WorkQueue
    roster: Roster
    has_files: bool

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
