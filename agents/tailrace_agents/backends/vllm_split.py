"""Split prefill on vLLM, whose NIXL connector lets a decode engine fetch a prompt's cache from another."""

import os
import socket
from typing import Any

from tailrace_agents.backends.base import RunningChoice
from tailrace_runtime.errors import UserError

# This is vLLM's default for how long a prefill engine keeps a cache that nobody has asked for.
_LEASE_S = 30


def transfer_config(role: str, given: Any) -> Any:
    """Return vLLM's `KVTransferConfig` for a role. `given` is the user's own, if there is one."""
    from vllm.config import KVTransferConfig
    from vllm.distributed.nixl_utils import is_nixl_available

    if not (given or is_nixl_available()):
        raise UserError(f"--role {role} needs NIXL on vLLM: run `pip install nixl`.")
    kv_role: Any = "kv_producer" if role == "prefill" else "kv_consumer"
    config = given or KVTransferConfig(kv_connector="NixlConnector", kv_role=kv_role)
    # By default, vLLM fails a request whose cache it cannot fetch.
    config.kv_load_failure_policy = "recompute"
    # Two engines on one machine would both take vLLM's default port. A hand-over names the port anyway.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(probe.getsockname()[1]))
    return config


def lease_s(vllm_config: Any) -> float:
    return float(vllm_config.kv_transfer_config.get_from_extra_config("kv_lease_duration", _LEASE_S))


def with_hand_over(generation: RunningChoice, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of vLLM's `SamplingParams`, with what either side of a hand-over needs."""
    if generation.decode_engine:
        # The request must finish, since an abort frees its cache. Its one token is dropped. It keeps its
        # other options, so that a refusal of them still comes before the answer begins.
        params, options = {"do_remote_decode": True}, options | {"max_tokens": 1, "min_tokens": 0}
    elif generation.hand_over:
        params = generation.hand_over.kv_transfer_params
    else:
        return options
    return options | {"extra_args": {**(options["extra_args"] or {}), "kv_transfer_params": params}}
