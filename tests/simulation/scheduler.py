"""Virtual time, and an event loop for each simulated process."""

import asyncio
import heapq
import itertools
import random
import signal
import sys
import time

# The wall clock's time when the monotonic one reads zero.
EPOCH_S = 1_800_000_000
SHORTEST_TIMER_S = 0.0005
MOST_CALLBACKS_IN_A_TURN = 1_000_000


class Scheduler:
    """Runs one process at a time. Computing takes no time, and waiting takes no real time."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 1000.0
        self.current = None
        # Errors that nothing in a process handled.
        self.errors = []
        # Each process has its own value of these module variables: (module, name, its factory).
        self.process_globals = []
        self._events, self._numbers = [], itertools.count()

    def later(self, delay_s, callback, *args, process=None):
        """Calls back inside the process, or outside all of them if there is none."""
        if process:
            process.call_later(delay_s, callback, *args)
        else:
            self.push(self.now + delay_s, None, (callback, args))

    def push(self, when, process, item):
        heapq.heappush(self._events, (when, next(self._numbers), process, item))

    def run(self, until_s, is_done=lambda: False):
        events = self._events
        while events and events[0][0] <= until_s and not is_done():
            self.now, _, process, item = heapq.heappop(events)
            if process is None:
                item[0](*item[1])
            elif not item._cancelled:
                process.wake(item)
        if not is_done():
            self.now = max(self.now, until_s)

    def switch_to(self, process):
        if (previous := self.current) is not process:
            for number, (module, name, _) in enumerate(self.process_globals):
                if previous:
                    previous.globals[number] = getattr(module, name)
                setattr(module, name, process.globals[number])
            sys.set_asyncgen_hooks(finalizer=process._asyncgen_finalizer_hook)
            self.current = process

    def take_over_clocks(self):
        """This cannot be undone, so a simulation has an operating-system process to itself."""
        time.monotonic = time.perf_counter = time.thread_time = lambda: self.now
        time.monotonic_ns = lambda: int(self.now * 1e9)
        time.time = lambda: EPOCH_S + self.now + (self.current.clock_error_s if self.current else 0)
        time.time_ns = lambda: int(time.time() * 1e6) * 1000


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets, whose order would otherwise depend on addresses in memory."""

    _numbers = itertools.count()

    def __init__(self, coroutine, **options):
        self._number = next(self._numbers)
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class Process(asyncio.BaseEventLoop):
    def __init__(self, scheduler, name):
        super().__init__()
        self.scheduler, self.name = scheduler, name
        self.globals = [first() for _, _, first in scheduler.process_globals]
        self.is_dead = self.is_frozen = False
        self.clock_error_s = 0
        # What the operating system does when the process ends, such as closing its sockets.
        self.at_exit = {}
        # This makes the protocol for a connection to its port, while it listens.
        self.accept = None
        self.parts = []
        self._signal_handlers = {}
        self.set_task_factory(lambda loop, coroutine, **options: _Task(coroutine, loop=loop, **options))

    def start(self, coroutine):
        """Runs it in this process, from the next moment on."""
        self.call_later(0, self.create_task, coroutine)

    def kill(self):
        """None of its code runs again, not even a `finally`. Keep it from the collector."""
        if not self.is_dead:
            self.is_dead, self.accept = True, None
            for release in list(self.at_exit):
                release()

    def thaw(self):
        self.is_frozen = False
        self.call_later(0, lambda: None)

    def terminate(self):
        self.call_later(0, self._signal_handlers.get(signal.SIGTERM, self.kill))

    def wake(self, handle):
        ready = self._ready
        ready.append(handle)
        if self.is_dead or self.is_frozen:
            return
        self.scheduler.switch_to(self)
        asyncio._set_running_loop(self)
        for _ in range(MOST_CALLBACKS_IN_A_TURN):
            if not ready or self.is_dead:
                break
            if not (handle := ready.popleft())._cancelled:
                handle._run()
        else:
            raise RuntimeError(f"{self.name} spins without waiting")
        asyncio._set_running_loop(None)

    # What follows replaces the parts of an event loop that touch the operating system.

    def time(self):
        return self.scheduler.now

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        self.scheduler.push(max(when, self.scheduler.now + SHORTEST_TIMER_S), self, timer)
        return timer

    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_soon(callback, *args, context=context)

    def run_in_executor(self, executor, work, *args):
        future = self.create_future()

        def run():
            try:
                result = work(*args)
            except Exception as error:
                future.cancelled() or future.set_exception(error)
            else:
                future.cancelled() or future.set_result(result)

        self.call_later(self.scheduler.rng.random() / 200, run)
        return future

    def add_signal_handler(self, number, callback):
        self._signal_handlers[number] = callback

    async def create_server(self, protocol_factory, *, sock, **_):
        self.accept = protocol_factory
        self.at_exit[sock.close] = None
        return _Listener(self)

    def is_running(self):
        return True

    def call_exception_handler(self, context):
        if not self.is_dead:
            self.scheduler.errors.append((self.name, context["message"], context.get("exception")))

    def __del__(self):
        pass


class _Listener:
    sockets = ()

    def __init__(self, process):
        self._process = process

    def close(self):
        self._process.accept = None
