"""One run, at the process that holds it."""

import asyncio
import logging

from tailrace_gateway.api.runs.journal import Journal, Replaced, RunFailed
from tailrace_gateway.api.runs.loop import RunInput, RunServices, ToolLoop, failed_turn_events
from tailrace_gateway.errors import ApiError, gateway_failed
from tailrace_gateway.offload import set_current_key
from tailrace_gateway.retries import first_of
from tailrace_gateway.streams.feed import DEADLINE
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_schemas.records.results import Start
from tailrace_schemas.records.tokens import Failure

log = logging.getLogger("tailrace.gateway")


class Run:
    is_opened = True

    def __init__(self, services: RunServices, start: Start, journal: Journal, *, is_detached: bool) -> None:
        self._services, self._start, self.journal, self.is_detached = services, start, journal, is_detached
        self._failure: Failure | None = None
        self._is_replaced = False
        self._stopping, self.has_ended = asyncio.Event(), asyncio.Event()
        journal.feed.owner = self

    def stop(self, failure: Failure) -> None:
        """End the run with an error, which readers get after the text so far."""
        self._failure = self._failure or failure
        self._stopping.set()

    def give_up(self, failure: Failure) -> None:
        """Stop the run, and give its readers here the error at once."""
        self.stop(failure)
        self.journal.feed.fail(failure)

    def step_down(self) -> None:
        """Leave the run, which has been taken over or deleted."""
        self._is_replaced = True
        self._stopping.set()

    async def run(self, given: RunInput | None) -> None:
        """Take the steps, and store the result. A run that has been stopped already needs no input."""
        start, feed, turns = self._start, self.journal.feed, self._services.turns
        set_current_key(start.key_name)
        timer = asyncio.get_running_loop().call_later((start.deadline - now_ms()) / 1000, self.stop, DEADLINE)
        try:
            if given and not self._failure:
                await first_of(self._take_steps(given), self._stopping.wait())
            if self._is_replaced:
                raise Replaced
            cut_short = await turns.cancel(self.journal, Caller(start.key_name))
            await self.journal.end(self._failure, *(failed_turn_events(cut_short) if cut_short else ()))
        except Replaced:
            feed.owner = None
            self.has_ended.set()
            await turns.stored_streams.run_reader.fill(feed, start)
        finally:
            timer.cancel()
            feed.memory.release()
            self.has_ended.set()

    async def _take_steps(self, given: RunInput) -> None:
        try:
            await ToolLoop(self._services, given, self.journal).run()
        except Replaced:
            self.step_down()
        except RunFailed as failed:
            self.stop(failed.failure)
        except ApiError as error:
            self.stop(error.as_failure())
        except Exception:
            log.exception(
                "Could not go on with a response", extra={"fields": {"request_id": self._start.head.id}}
            )
            self.stop(gateway_failed().as_failure())
