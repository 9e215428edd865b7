"""Starts a client's stream, and leaves it when the client has its answer or has gone."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

from tailrace_gateway.api.common.headers import is_resumable, priority
from tailrace_gateway.api.common.operations import Started
from tailrace_gateway.errors import ApiError, gateway_failed
from tailrace_gateway.streams.feed import DISCONNECTED
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.types import Caller, GenerationRequest


async def start_stream(
    starter: StreamStarter, generation: GenerationRequest, caller: Caller, headers: Mapping[str, str]
) -> Started:
    generation.resumable, generation.idempotency_key = is_resumable(headers), caller.idempotency_key
    generation.priority = priority(headers, generation.priority)
    stream = await starter.start(generation, caller)
    leave = partial(starter.leave, stream)
    return Started(stream, leave, generation.stream, generation.background, generation.resumable)


@contextlib.contextmanager
def answering(started: Started) -> Iterator[None]:
    """Leave the stream after this block, and note why if its client has not had the whole answer."""
    subscription = started.stream.subscription
    try:
        yield
    except (ConnectionError, asyncio.CancelledError):
        # A streaming client may normally disconnect as soon as it has the last event.
        if not started.is_streamed:
            subscription.cut_short = DISCONNECTED
        raise
    except Exception as error:
        subscription.cut_short = (error if isinstance(error, ApiError) else gateway_failed()).as_failure()
        raise
    finally:
        started.leave()
