"""Carries requests from the simulated processes to the log and the database, and the answers back."""

import asyncio
from dataclasses import dataclass

from aiokafka import errors


@dataclass
class Link:
    """The state of one process's way to Kafka and the database. Faults change it."""

    is_cut: bool = False
    most_delay_s: float = 0
    # A connection breaks before or after its request has had its effect, so trying again may repeat that.
    share_of_resets: float = 0


class Network:
    def __init__(self, scheduler, log):
        self.scheduler, self.log = scheduler, log
        self.is_kafka_down = self.is_database_down = False
        self._links = {}

    def link(self, process):
        return self._links.get(process) or self._links.setdefault(process, Link())


class Connection:
    """Requests arrive in order. After a timeout the client reconnects, and an old one may arrive late."""

    def __init__(self, network, timeout_s, to_database=False):
        self._to_database = to_database
        self._network, self._scheduler, self._timeout_s = network, network.scheduler, timeout_s
        self._process = asyncio.get_running_loop()
        self._link = network.link(self._process)
        self._last_arrival = 0.0

    def call(self, request, *args):
        """Returns a future for the result of running `request` at the broker."""

        def at_once(reply):
            try:
                reply(request(*args))
            except errors.KafkaError as error:
                reply(error)

        return self.call_and_wait(at_once)

    def call_and_wait(self, request, timeout_s=None):
        """The request gets a function to call with its result or its error, at once or later."""
        scheduler, process, future = self._scheduler, self._process, self._process.create_future()
        give_up_at = scheduler.now + (timeout_s or self._timeout_s)

        def arrive():
            # What a killed process had only just written may not have left its machine.
            if self._is_cut() or (process.is_dead and scheduler.rng.random() < 0.5):
                time_out()
            elif self._is_reset():
                process.call_later(self._delay_s(), settle, errors.KafkaConnectionError())
            else:
                request(reply)

        def reply(result):
            if self._is_reset():
                process.call_later(self._delay_s(), settle, errors.KafkaConnectionError())
            elif self._is_cut() or (when := scheduler.now + self._delay_s()) > give_up_at:
                time_out()
            else:
                process.call_at(when, settle, result)

        def time_out():
            process.call_at(give_up_at, settle, errors.RequestTimedOutError())

        def settle(result):
            if future.done():
                return
            if isinstance(result, Exception):
                self._last_arrival = 0
                future.set_exception(result)
                future.exception()
            else:
                future.set_result(result)

        self._last_arrival = max(self._last_arrival, scheduler.now + self._delay_s())
        if self._last_arrival > give_up_at:
            time_out()
        scheduler.push(self._last_arrival, None, (arrive, ()))
        return future

    def _is_cut(self):
        return self._link.is_cut or (self._network.is_kafka_down and not self._to_database)

    def _is_reset(self):
        return self._link.share_of_resets and self._scheduler.rng.random() < self._link.share_of_resets

    def _delay_s(self):
        share = self._scheduler.rng.random()
        return 0.0005 + share * 0.002 + share**3 * self._link.most_delay_s
