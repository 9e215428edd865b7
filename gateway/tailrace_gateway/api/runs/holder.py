"""The runs that this process holds. It takes over those whose holders have died."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, replace

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.mcp.request import McpRequest
from tailrace_gateway.api.responses.history import Histories
from tailrace_gateway.api.runs.journal import Journal, Progress
from tailrace_gateway.api.runs.loop import RunInput, RunServices
from tailrace_gateway.api.runs.run import Run
from tailrace_gateway.errors import ApiError, gateway_failed
from tailrace_gateway.limits.pools import Hold
from tailrace_gateway.retries import is_retryable, pause_after, retry_forever
from tailrace_gateway.storage import runs as rows
from tailrace_gateway.storage.runs import NOBODY, Ending, RunState, Step
from tailrace_gateway.storage.stored_stream import INFLATION, StoredStream
from tailrace_gateway.storage.stream_store import NewStream, StreamStore
from tailrace_gateway.streams.feed import DISCONNECTED, Feed, Subscription
from tailrace_gateway.streams.starter import SHUTTING_DOWN
from tailrace_gateway.types import Caller
from tailrace_runtime.database.statements import GroupCommit
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import decode, validate
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.service.lifecycle import Service
from tailrace_schemas.api.responses import ResponseRequest
from tailrace_schemas.records.clean import cancellation
from tailrace_schemas.records.results import Head
from tailrace_schemas.records.runs import RunRequest
from tailrace_schemas.records.tokens import GATEWAY_LOST, NOT_STARTED, Failure

log = logging.getLogger("tailrace.gateway")
POLL_INTERVAL_S = 0.5
# While the cluster has no run, the database is asked less often.
IDLE_POLL_INTERVAL_S = 2
# Each process takes over this many runs in one poll, so that several share those of a dead one.
TAKEN_AT_ONCE = 50


@dataclass
class OwnRun:
    """A run, as the request that has started it sees it."""

    head: Head
    head_bytes: int
    subscription: Subscription
    run: Run

    def model_version(self) -> None:
        """Each turn has its own version."""

    def give_up(self, failure: Failure) -> None:
        self.run.give_up(failure)

    def leave(self) -> None:
        self.subscription.close()
        if not self.run.is_detached:
            self.run.stop(DISCONNECTED)


class RunHolder:
    def __init__(
        self,
        service: Service,
        presence: Presence,
        store: StreamStore,
        histories: Histories,
        services: RunServices,
    ) -> None:
        self._service, self._presence, self._store, self._database = service, presence, store, store.database
        self._histories, self.services, self._stored_streams = (
            histories,
            services,
            services.turns.stored_streams,
        )
        self._write = GroupCommit[tuple[int, Step | Ending], dict[str, RunState]](
            lambda changes: self._database.write(rows.write_changes, changes)
        ).add
        self._running: dict[str, Run] = {}
        # These runs are being inserted or taken.
        self._starting: set[str] = set()

    @property
    def id(self) -> str:
        return self._presence.id

    async def start(self, given: RunInput, new: NewStream | None) -> OwnRun:
        """Start a run here. Without rows to insert, it lives only in memory."""
        if not given.is_detached:
            return await self._start(given, new)
        # Its client may leave while the rows are being inserted, and come back under the same key.
        starting = asyncio.create_task(self._start(given, new))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            with contextlib.suppress(ApiError):
                (await starting).leave()
            raise

    async def _start(self, given: RunInput, new: NewStream | None) -> OwnRun:
        start, feed = given.start, self._stored_streams.new_feed(given.start)
        allowance = self.services.keyring.allowance(start.key_name)
        allowance.streams.check(1)
        with contextlib.ExitStack() as held:
            # Between its turns, a run without a client would otherwise count against no limit.
            held.enter_context(Hold(allowance.connections, int(given.is_detached)))
            held.enter_context(feed.memory).grow(given.history.weight)
            if new:
                self._starting.add(feed.id)
                try:
                    await self._store.add(new)
                finally:
                    self._starting.discard(feed.id)
            journal = Journal(feed, Progress(start.head, given.mcp.approved), self._write if new else None)
            run = Run(self.services, start, journal, is_detached=given.is_detached)
            own = OwnRun(start.head, given.history.weight, Subscription(feed), run)
            self._launch(run, given, held.pop_all())
        return own

    async def run_queued(self, run_id: str, failure: Failure | None) -> None:
        """Begin or fail a queued run unless it has begun. Return when it has ended, at whichever process."""
        if run_id not in self._starting:
            await asyncio.shield(self._take_later(RunState(run_id, 0, None), failure))
        while await retry_forever(self._database.read, rows.exists, run_id):
            run = self._running.get(run_id)
            await (
                run.has_ended.wait()
                if run and not run.has_ended.is_set()
                else asyncio.sleep(2 * POLL_INTERVAL_S)
            )

    async def watch(self) -> None:
        """Follow cancellations and take-overs, and take over the runs of dead processes."""
        next_poll_at = 0.0
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            if self._running or time.monotonic() >= next_poll_at:
                with contextlib.suppress(ApiError):
                    holders = await self._poll()
                    next_poll_at = 0 if holders else time.monotonic() + IDLE_POLL_INTERVAL_S

    async def stop(self) -> None:
        """Let calls of tools end before the process does. Their outcome would otherwise be unknown."""
        shutdown = self.services.turns.shutdown
        shutdown.has_begun = True
        for run in self._running.values():
            if not run.is_detached:
                run.give_up(SHUTTING_DOWN)
        if shutdown.steps_under_way:
            log.info("Waiting for calls of tools to end")
            await self._service.drain(lambda: shutdown.steps_under_way > 0)

    async def _poll(self) -> list[str]:
        """Act on the runs' rows, and return the ids of the processes that hold any."""
        stored = {run_id: run for run_id, run in self._running.items() if run.journal.is_stored}
        holders = await self._database.read(rows.holders)
        own = await self._database.read(rows.held_by, self.id) if self.id in holders else []
        for run_id in stored.keys() - {state.id for state in own}:
            stored[run_id].step_down()
        for state in own:
            if state.id in stored and state.failure:
                stored[state.id].stop(Failure.model_validate(loads(state.failure)))
            elif not (state.id in stored or state.id in self._running or state.id in self._starting):
                # Its row was inserted, although its client was told that this had failed.
                self._take_later(state, NOT_STARTED)
        roster = self._presence.roster
        dead = [one for one in holders if one == NOBODY or (one != self.id and roster.is_dead(one))]
        if dead and roster.is_connected and not self._service.stopping.is_set():
            is_dispatcher = self._presence.role == "dispatcher"
            for state in await self._database.read(rows.left_by, dead, is_dispatcher, TAKEN_AT_ONCE):
                if state.id not in self._starting:
                    self._take_later(state)
        return holders

    def _take_later(self, state: RunState, failure: Failure | None = None) -> asyncio.Task[None]:
        self._starting.add(state.id)
        task = self._service.spawn(self._take(state, failure))
        task.add_done_callback(lambda _: self._starting.discard(state.id))
        return task

    async def _take(self, state: RunState, failure: Failure | None) -> None:
        if state.id in self._running:
            return
        taken = await retry_forever(self._database.write, rows.take_run, state.id, state.epoch, self.id)
        stored = taken and await retry_forever(self._stored_streams.get_any, state.id)
        if not stored:
            if taken:
                await retry_forever(self._database.write, rows.remove_runs, [state.id])
            return
        if taken.failure or not taken.request:
            failure = (
                Failure.model_validate(loads(taken.failure)) if taken.failure else cancellation(GATEWAY_LOST)
            )
        feed, given = self._stored_streams.new_feed(stored.start), None
        while not (given or failure):
            try:
                given = await self._read_input(stored, taken.request, feed)
            except ApiError as error:
                feed.memory.release()
                if is_retryable(error):
                    await pause_after(error)
                else:
                    failure = error.as_failure()
            except Exception:
                log.exception("Could not read a response", extra={"fields": {"request_id": state.id}})
                failure = gateway_failed().as_failure()
        progress = Progress(stored.start.head, given.mcp.approved if given else [])
        journal = Journal(feed, progress, self._write, state.epoch + 1)
        run = Run(self.services, stored.start, journal, is_detached=True)
        journal.load(await retry_forever(self._database.read, rows.read_steps, state.id))
        if failure:
            run.stop(failure)
        self._launch(run, given, contextlib.ExitStack())

    async def _read_input(self, stored: StoredStream, encoded: bytes, feed: Feed) -> RunInput:
        start, request = stored.start, validate(RunRequest, decode(encoded))
        feed.memory.grow(weight := len(encoded) * INFLATION)
        caller = Caller(
            key_name=start.key_name,
            key_id=request.key_id,
            user=request.user,
            request_id=request.x_request_id,
            traceparent=request.traceparent,
        )
        history = await self._histories.input_of(start.head.id, replace(caller, hold_memory=feed.memory.grow))
        history.users = stored.users
        asked = await JsonBody(request.body, weight).parse(ResponseRequest)
        return RunInput(start, asked, McpRequest(request.body, asked, history.items), history, caller, True)

    def _launch(self, run: Run, given: RunInput | None, held: contextlib.ExitStack) -> None:
        run_id = run.journal.feed.id
        self._running[run_id] = run

        def end(_: object) -> None:
            held.close()
            del self._running[run_id]

        self._service.spawn(run.run(given)).add_done_callback(end)
