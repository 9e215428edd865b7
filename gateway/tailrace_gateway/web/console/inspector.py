"""`/console/streams/{id}`: a stream's raw tokens and clean events as JSON Lines, until it ends."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import Prompter
from tailrace_gateway.streams.hub import Hub
from tailrace_gateway.types import Caller
from tailrace_gateway.web.console.scan import Scan, TooFar
from tailrace_gateway.web.console.timeline import Timeline
from tailrace_gateway.web.door import CALLER
from tailrace_runtime.codec import BadRecord, encode, validate
from tailrace_runtime.kafka.reader import SMALL_FETCH_BYTES, Reader
from tailrace_runtime.kafka.topics import Topic
from tailrace_schemas.ids import StreamAddress, stream_address
from tailrace_schemas.tokens import Opened

MAX_INSPECTIONS = 8
MAX_INSPECTIONS_PER_KEY = 4
FIND_TIMEOUT_S = 30
FOLLOW_TIMEOUT_S = 600
POLL_S = 0.04
KEEP_ALIVE_S = 10
_HEADERS = {
    "Content-Type": "application/x-ndjson",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
    "X-Content-Type-Options": "nosniff",
}
_SHOWN: dict[str, Any] = {
    **dict.fromkeys(("id", "t", "api", "model", "choices", "prompt_tokens", "engine", "gateway"), True),
    **dict.fromkeys(("key_name", "user", "x_request_id", "traceparent", "replayed"), True),
    "parsing": {"tool_parser", "reasoning_parser", "stop"},
}


class Inspector:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._cluster, self._catalog = hub, hub.cluster, hub.catalog
        self._running: Counter[str | None] = Counter()

    async def inspect(self, request: web.Request) -> web.StreamResponse:
        stream_id = request.match_info["id"]
        address = stream_address(stream_id)
        if not address or max(address.tokens_lane, address.clean_lane) >= self._cluster.lanes:
            raise _not_found()
        with self._turn(request[CALLER].key_name):
            # Small fetches, because each is unpacked and searched in one turn of the event loop.
            tokens = Scan(
                Reader(self._cluster, Topic.TOKENS, address.tokens_lane, SMALL_FETCH_BYTES), stream_id
            )
            clean = Scan(Reader(self._cluster, Topic.CLEAN, address.clean_lane, SMALL_FETCH_BYTES), stream_id)
            try:
                async with asyncio.timeout(FIND_TIMEOUT_S):
                    opened = await _find(request[CALLER], self._hub, address, tokens)
                    await clean.rewind(address.created_ms, lambda event: event[1] == 0)
            except (TimeoutError, TooFar):
                message = "The stream could not be found in time. `tailrace record` has no such limit."
                raise ApiError(503, message, code="unavailable") from None
            models = [model for model in self._catalog.models() if model.hash == opened.model_hash]
            report = _Report(models[0].prompter if models else None)
            await report.begin(request, opened, address)
            await report.follow(tokens, clean)
            return report.response

    @contextlib.contextmanager
    def _turn(self, tenant: str | None) -> Iterator[None]:
        if self._running.total() >= MAX_INSPECTIONS or self._running[tenant] >= MAX_INSPECTIONS_PER_KEY:
            message = "Too many streams are being inspected; try again shortly."
            raise ApiError(429, message, code="overloaded")
        self._running[tenant] += 1
        try:
            yield
        finally:
            self._running[tenant] -= 1


async def _find(caller: Caller, hub: Hub, address: StreamAddress, tokens: Scan) -> Opened:
    entry = await tokens.rewind(address.created_ms, lambda entry: entry.get("type") == "opened")
    try:
        opened = validate(Opened, entry)
    except BadRecord:
        raise _not_found() from None
    # Deleting a stored response leaves its tokens in the log.
    if opened.key_name != caller.key_name or (opened.keep and not await hub.kept.find(opened.id, caller)):
        raise _not_found()
    return opened


def _not_found() -> ApiError:
    message = "No such stream: the id is wrong, or it has expired, was deleted or is another API key's."
    return ApiError(404, message, code="stream_not_found")


class _Report:
    def __init__(self, prompter: Prompter | None) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._prompter, self._timeline = prompter, Timeline()
        self._texts: dict[int, str | None] = {}
        self._written_at = 0.0

    async def begin(self, request: web.Request, opened: Opened, address: StreamAddress) -> None:
        await self.response.prepare(request)
        lanes = {"tokens_lane": address.tokens_lane, "clean_lane": address.clean_lane}
        shown = opened.model_dump(include=_SHOWN)
        await self._write({"type": "opened", **shown, **lanes, "has_text": self._prompter is not None})

    async def follow(self, tokens: Scan, clean: Scan) -> None:
        limit = None
        try:
            async with asyncio.timeout(FOLLOW_TIMEOUT_S):
                while self._timeline.wants_more:
                    await self._advance(tokens, clean)
        except TimeoutError:
            limit = "time"
        except TooFar:
            limit = "bytes"
        # The reader may have stalled, and must not keep its turn.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_S):
                await self._write({"type": "end", "limit": "length" if self._timeline.cut else limit})

    async def _advance(self, tokens: Scan, clean: Scan) -> None:
        timeline, behind = self._timeline, False
        # Events first: the tokens that led to one are always in the log before it.
        if timeline.wants_events:
            for event in await clean.more():
                timeline.add_event(event)
            behind = not clean.caught_up
        if timeline.wants_entries:
            for entry in await tokens.more():
                timeline.add_entry(entry)
            behind = behind or not tokens.caught_up
            if tokens.caught_up:
                timeline.entries_caught_up()
        news = {
            "tokens": [[*token, await self._text(token[2])] for token in timeline.tokens],
            "marks": timeline.marks,
            "events": timeline.events,
        }
        timeline.tokens, timeline.marks, timeline.events = [], [], []
        if any(news.values()) or time.monotonic() - self._written_at > KEEP_ALIVE_S:
            await self._write({"type": "news", **news})
        if not behind and timeline.wants_more:
            await asyncio.sleep(POLL_S)

    async def _text(self, token: int) -> str | None:
        if self._prompter and token not in self._texts:
            try:
                (piece,), text = self._prompter.token_strings([token]), await self._prompter.decode([token])
            except ApiError:
                return None
            # SentencePiece drops the space of a token that stands first.
            self._texts[token] = " " + text if piece.count("▁") > text.count(" ") + text.count("▁") else text
            await asyncio.sleep(0)
        return self._texts.get(token)

    async def _write(self, line: dict[str, Any]) -> None:
        self._written_at = time.monotonic()
        await self.response.write(encode(line) + b"\n")
