"""`/console/usage`: what the caller's key uses, and what it has waiting."""

from typing import Any

from tailrace_gateway.admission.allowance import KeyLimits
from tailrace_gateway.admission.sharing import use_of
from tailrace_gateway.streams.hub import Hub


def usage_of(hub: Hub, key_name: str | None) -> dict[str, Any]:
    allowance = hub.keyring.allowance(key_name)
    own = use_of(allowance)
    uses = [own, *hub.shared_limits.elsewhere(key_name)]
    return {
        "limits": allowance.limits.model_dump(include=set(KeyLimits.model_fields)),
        "is_shared": hub.settings.shared_limits,
        **{name: sum(getattr(use, name) for use in uses) for name in ("running", "requests", "tokens")},
        "requests_left": max(int(own.requests_left), 0),
        "tokens_left": max(int(own.tokens_left), 0),
        "waiting": dict(hub.queue.waiting(key_name)),
        "hearing": hub.roster.hearing,
        "has_dispatcher": hub.queue.is_served,
        "has_files": hub.storage.is_set_up,
    }
