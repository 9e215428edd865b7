"""Shares limits across gateways. Each reports its keys' use in heartbeats, and deducts the others' use."""

from tailrace_gateway.limits.allowance import Allowance
from tailrace_gateway.limits.keys import Keyring
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.heartbeats import Heartbeat, KeyUse


def use_of(allowance: Allowance) -> KeyUse:
    return KeyUse(
        running=allowance.streams.counter.own,
        choices=allowance.choices.total(),
        requests=allowance.requests.used,
        tokens=allowance.tokens.used,
        requests_left=allowance.requests.balance,
        tokens_left=allowance.tokens.balance,
    )


class SharedLimits:
    def __init__(self, keyring: Keyring, presence: Presence) -> None:
        self._keyring, self._presence = keyring, presence
        # The latest report of each peer, by key name.
        self._peers: dict[str, dict[str, KeyUse]] = {}

    def report(self) -> dict[str, KeyUse]:
        allowances = self._keyring.allowances.items()
        return {name: use_of(allowance) for name, allowance in allowances if name and _is_in_use(allowance)}

    def elsewhere(self, key_name: str | None) -> list[KeyUse]:
        return [keys[key_name] for keys in self._peers.values() if key_name in keys]

    def on_heartbeat(self, beat: Heartbeat) -> None:
        """Apply a heartbeat. Only peers of one role share, so a key's backlog never blocks its clients."""
        if beat.id == self._presence.id:
            self._count_running()
        elif beat.role == self._presence.role and not self._is_sibling(beat):
            before = self._peers.get(beat.id)
            for name, use in beat.keys.items():
                if name in self._keyring.names:
                    earlier = None if before is None else before.get(name, _NONE)
                    _charge(self._keyring.allowance(name), use, earlier)
            self._peers[beat.id] = beat.keys

    def _is_sibling(self, beat: Heartbeat) -> bool:
        """Return whether the sender is another worker of this gateway, whose use is counted already."""
        return beat.group is not None and beat.group == self._keyring.pools.worker_group.name

    def _count_running(self) -> None:
        alive = {beat.id for beat in self._presence.roster.alive(self._presence.role)}
        self._peers = {peer: keys for peer, keys in self._peers.items() if peer in alive}
        for name in self._keyring.names:
            allowance, uses = self._keyring.allowance(name), self.elsewhere(name)
            allowance.streams.held_elsewhere = sum(use.running for use in uses)
            allowance.choices_elsewhere = sum(use.choices for use in uses)


_NONE = KeyUse(running=0, choices=0, requests=0, tokens=0, requests_left=0, tokens_left=0)


def _is_in_use(allowance: Allowance) -> bool:
    """Return whether to report a key. Use through peers counts too, so a debt outlives its gateway."""
    buckets = (allowance.requests, allowance.tokens)
    return any(bucket.used or bucket.balance < (bucket.per_minute or 0) for bucket in buckets)


def _charge(allowance: Allowance, use: KeyUse, before: KeyUse | None) -> None:
    """Deduct a peer's use since its last report. For a peer's first report, adopt its balance if lower."""
    if before:
        allowance.requests.deduct(use.requests - before.requests)
        allowance.tokens.deduct(use.tokens - before.tokens)
    else:
        allowance.requests.deduct(max(allowance.requests.balance - use.requests_left, 0))
        allowance.tokens.deduct(max(allowance.tokens.balance - use.tokens_left, 0))
