"""Gives each job its whole prompt, from memory or from the log."""

import asyncio
import time

from cachetools import TTLCache

from tailrace_agents.backends.base import Refusal
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.models.jobs import complete, read_prefix, read_request
from tailrace_schemas.records.job import unpack_tokens
from tailrace_schemas.records.requests import Generate, Retry
from tailrace_schemas.records.tokens import RECORDS_LOST

LOG_READERS = 4
REMEMBERED_BYTES, REMEMBERED_S = 128 << 20, 600


class Jobs:
    """No read has a timeout: a broker outage must fail nothing, and each stream has its deadline."""

    def __init__(self, cluster: Cluster, lane: int) -> None:
        self._cluster, self._lane = cluster, lane
        self._readers = asyncio.Semaphore(LOG_READERS)
        # These are packed prompts, by their streams' ids.
        self._prompts: TTLCache[str, str] = TTLCache(REMEMBERED_BYTES, REMEMBERED_S, time.monotonic, len)

    async def complete(self, request: Generate) -> None:
        """Complete the prompt of a request from this engine's own lane."""
        if prefix := request.prefix:
            if (packed := self._prompts.get(prefix.id)) is not None:
                complete(request, unpack_tokens(packed))
            else:
                async with self._readers:
                    earlier = await read_prefix(self._cluster, self._lane, prefix)
                if earlier is None:
                    raise _lost()
                complete(request, earlier)
        if request.may_be_prefix and len(prompt := request.job.prompts[0]) <= REMEMBERED_BYTES:
            self._prompts[request.opened.id] = prompt

    async def original_of(self, retry: Retry) -> Generate:
        async with self._readers:
            original = await read_request(self._cluster, retry.request, retry.id)
        if original is None:
            raise _lost()
        return original


def _lost() -> Refusal:
    return Refusal(RECORDS_LOST.message, status=RECORDS_LOST.status, code=RECORDS_LOST.code)
