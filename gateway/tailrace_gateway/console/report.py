"""Writes a stream's raw tokens and clean events as JSON Lines, until it ends.

The lines are one `opened`, any number of `news`, and one `end`. Repeats are already removed.

`news` has `tokens` as [choice, time, id, text], `events` as [choice, kind, payload], and `marks` for the
other entries. `now` is the gateway's time once a running stream has been read up to the present, and
`lost_engine` names an engine that is no longer heard from.

The `limit` of `end` is null, `length`, `bytes`, `time` or `deleted`. If the client got an error or left,
`told` has the `status`, `code`, `message`, time `t`, and the most `events` that the client can have got.
If the gateway never confirmed the answer, there is `unconfirmed` instead.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any

from aiohttp import web

from tailrace_gateway.console.scan import Scan, TooFar
from tailrace_gateway.console.timeline import MAX_EVENTS, Timeline
from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting import Prompter
from tailrace_gateway.storage.stored_stream import StoredStream
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.statements import pages
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.membership.roster import Roster
from tailrace_schemas.records.ids import StreamAddress
from tailrace_schemas.records.tokens import Opened

FOLLOW_TIMEOUT_S = 600
POLL_S = 0.04
KEEP_ALIVE_S = 10
DELETION_CHECK_S = 0.25
# After a gateway has ended an answer, the pipeline gets this long to end the stream too.
PIPELINE_WAIT_MS = 2000
# A gateway's verdict may come after the stream's end. The search stops once it exceeds both these limits.
AFTER_END_MS = 5000
AFTER_END_BYTES = 8 << 20
_HEADERS = {
    "Content-Type": "application/x-ndjson",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
    "X-Content-Type-Options": "nosniff",
}
_SHOWN: dict[str, Any] = {
    **dict.fromkeys(("id", "t", "api", "model", "choices", "prompt_tokens", "engine", "gateway"), True),
    **dict.fromkeys(("key_name", "user", "x_request_id", "traceparent", "replayed", "detached"), True),
    "parsing": {"tool_parser", "reasoning_parser", "stop", "include_stop_str_in_output"},
    "view": {"hide_reasoning"},
    "guarding": {"rules", "changes_text", "input_hits"},
}


class Report:
    # `begin` sets this.
    _timeline: Timeline

    def __init__(
        self, prompter: Prompter | None, roster: Roster, is_deleted: Callable[[], Awaitable[bool]]
    ) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._prompter, self._roster, self._is_deleted = prompter, roster, is_deleted
        self._lost_engine: str | None = None
        self._texts: dict[int, str | None] = {}
        self._written_at = self._checked_at = 0.0
        self._has_caught_up = self._hides_tokens = False

    async def begin(self, request: web.Request, opened: Opened, address: StreamAddress, **more: Any) -> None:
        await self.response.prepare(request)
        self._timeline = Timeline(opened)
        self._hides_tokens = opened.guarding is not None and opened.guarding.changes_text
        lanes = {"tokens_lane": address.tokens_lane, "clean_lane": address.clean_lane}
        shown = opened.model_dump(include=_SHOWN)
        has_text = self._prompter is not None
        await self._write({"type": "opened", **shown, **lanes, "has_text": has_text, **more})

    async def send_answer(
        self, request: web.Request, stored: StoredStream, address: StreamAddress
    ) -> web.StreamResponse:
        """Report a stored stream that the log no longer has. The database has its events, but no tokens."""
        start, head = stored.start, stored.start.head
        described = head.model_dump(include={"id", "api", "model", "choices", "prompt_tokens"})
        view = {name: True for name, value in head.view.items() if value is True}
        opened = Opened(
            **described,
            t=address.created_ms,
            model_hash="",
            deadline=start.deadline,
            key_name=start.key_name,
            view=view,
        )
        await self.begin(request, opened, address, answer_only=True)
        timeline = self._timeline
        for events in pages(enumerate(islice(stored.events or (), MAX_EVENTS + 1))):
            for number, event in events:
                timeline.add_event([head.id, number, *event])
            shown = [event for event in timeline.events if event[1] != "jail"]
            await self._write({"type": "news", "tokens": [], "marks": [], "events": shown, "now": None})
            timeline.events = []
            await asyncio.sleep(0)
        await self._end(None)
        return self.response

    async def follow(self, tokens: Scan, clean: Scan) -> None:
        timeline, limit = self._timeline, None
        try:
            async with asyncio.timeout(FOLLOW_TIMEOUT_S):
                while timeline.wants_more and not await self._was_deleted_lately():
                    await self._advance(tokens, clean)
                    verdict = timeline.verdict
                    if verdict and clean.caught_up and now_ms() > verdict.t + PIPELINE_WAIT_MS:
                        break
                if timeline.has_ended:
                    await self._read_last_entries(tokens, clean.found_ms)
        except TimeoutError:
            limit = "time"
        except TooFar:
            limit = "bytes"
        await self._end(limit)

    async def _end(self, limit: str | None) -> None:
        timeline = self._timeline
        end: dict[str, Any] = {"type": "end", "limit": "length" if timeline.cut else limit}
        if await self._was_deleted():
            end["limit"] = "deleted"
        else:
            end |= timeline.delivery()
        # A stalled reader must not keep its inspection slot.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_S):
                await self._write(end)

    async def _was_deleted_lately(self) -> bool:
        return time.monotonic() - self._checked_at > DELETION_CHECK_S and await self._was_deleted()

    async def _was_deleted(self) -> bool:
        """The report has begun, so it goes on if the database fails now."""
        self._checked_at = time.monotonic()
        with contextlib.suppress(ApiError):
            return await self._is_deleted()
        return False

    async def _read_last_entries(self, tokens: Scan, ended_ms: int) -> None:
        """Read what follows the last token, such as a move, a failure and the gateway's verdict."""
        enough_bytes = tokens.scanned_bytes + AFTER_END_BYTES
        while not self._timeline.verdict:
            for entry in await tokens.more():
                self._timeline.add_entry(entry)
            if any((news := await self._take_news()).values()):
                await self._write({"type": "news", **news, "now": None, "lost_engine": None})
            is_far = tokens.scanned_bytes > enough_bytes and tokens.reached_ms > ended_ms + AFTER_END_MS
            may_yet_come = self._timeline.lacks_receipt and now_ms() < ended_ms + AFTER_END_MS
            if is_far or (tokens.caught_up and not may_yet_come):
                return
            if tokens.caught_up:
                await asyncio.sleep(POLL_S)

    async def _advance(self, tokens: Scan, clean: Scan) -> None:
        timeline, behind = self._timeline, False
        # Read events first, because the tokens that caused an event are always in the log before it.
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
        news = await self._take_news()
        is_live = not behind and timeline.wants_events
        is_due = (is_live and not self._has_caught_up) or time.monotonic() - self._written_at > KEEP_ALIVE_S
        self._has_caught_up = self._has_caught_up or is_live
        engine = timeline.awaited_engine if is_live else None
        lost_engine = engine if engine and self._roster.is_dead(engine) else None
        if is_due or any(news.values()) or (is_live and lost_engine != self._lost_engine):
            self._lost_engine, now = lost_engine, now_ms() if is_live else None
            await self._write({"type": "news", **news, "now": now, "lost_engine": lost_engine})
        if not behind and timeline.wants_more:
            await asyncio.sleep(POLL_S)

    async def _take_news(self) -> dict[str, Any]:
        timeline = self._timeline
        news: dict[str, Any] = {
            "tokens": [await self._describe(*token) for token in timeline.tokens],
            "marks": timeline.marks,
            "events": timeline.events,
        }
        timeline.tokens, timeline.marks, timeline.events = [], [], []
        return news

    async def _describe(self, choice: int, t: float, token: int) -> list[Any]:
        return [choice, t, None, None] if self._hides_tokens else [choice, t, token, await self._text(token)]

    async def _text(self, token: int) -> str | None:
        if self._prompter and token not in self._texts:
            try:
                (piece,), text = self._prompter.token_strings([token]), await self._prompter.decode([token])
            except ApiError:
                return None
            # SentencePiece drops the leading space of a text's first token.
            self._texts[token] = " " + text if piece.count("▁") > text.count(" ") + text.count("▁") else text
            await asyncio.sleep(0)
        return self._texts.get(token)

    async def _write(self, line: dict[str, Any]) -> None:
        self._written_at = time.monotonic()
        await self.response.write(encode(line) + b"\n")
