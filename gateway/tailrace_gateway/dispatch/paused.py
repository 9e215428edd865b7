"""Reports queued work that is paused because this dispatcher has no API key for its team."""

import logging

from prometheus_client import Gauge

from tailrace_gateway.limits.keys import Keyring
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.heartbeats import Heartbeat

log = logging.getLogger("tailrace.dispatcher")
PAUSED = Gauge("tailrace_queue_paused", "Queued requests of teams that have no API key on this dispatcher.")


class PausedWork:
    """Finds paused work in this dispatcher's own heartbeats. Only the log names the teams."""

    def __init__(self, keyring: Keyring, presence: Presence) -> None:
        self._keyring, self._presence = keyring, presence
        self._teams: set[str | None] = set()
        presence.listeners.append(self._on_heartbeat)

    def why_not_ready(self) -> str | None:
        """Report paused work only if there are no keys at all, since removing one key is routine."""
        if self._teams and self._keyring.open_to_all:
            return "queued work belongs to API keys; give this dispatcher --api-keys-file or --api-key"
        return None

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.id != self._presence.id:
            return
        paused = [backlog for backlog in beat.backlog if self._keyring.lacks_key(backlog.key_name)]
        teams = {backlog.key_name for backlog in paused}
        for team in teams - self._teams:
            log.warning(
                "The queued work of %r is paused until --api-keys-file or --api-key has a key for it", team
            )
        self._teams = teams
        PAUSED.set(sum(backlog.requests for backlog in paused))
