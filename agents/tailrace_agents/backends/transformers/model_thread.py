"""The thread in which a model runs, so that the event loop stays free."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tailrace_agents.backends.transformers.loading import use_this_thread
from tailrace_agents.backends.transformers.sequence import Work
from tailrace_agents.backends.transformers.step import Report

W = TypeVar("W", bound=Work)


class ModelThread(ABC, Generic[W]):
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[list[W]] = queue.SimpleQueue()
        self._waiting: list[W] = []
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def start(self, stepped: Callable[[list[Report]], Any], crashed: Callable[[Exception], Any]) -> None:
        """Both callbacks run on the model's thread."""
        self._stepped, self._crashed = stepped, crashed
        self._thread.start()

    def submit(self, work: list[W]) -> None:
        self._inbox.put(work)

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self._inbox.put([])
        self._thread.join(timeout)

    @abstractmethod
    def _step(self) -> list[Report]: ...

    def _collect(self, *, is_idle: bool) -> None:
        """Move submitted work to `_waiting`. If the thread is idle, block until some arrives."""
        if is_idle:
            self._waiting += self._inbox.get()
        while not self._inbox.empty():
            self._waiting += self._inbox.get()
        # Interactive work goes before queued work. The agent has already ordered each class.
        alive = (work for work in self._waiting if not work.done)
        self._waiting = sorted(alive, key=lambda work: work.is_queued)

    def _run(self) -> None:
        try:
            use_this_thread()
            while not self._stopping:
                reports = self._step()
                if not self._stopping:
                    self._stepped(reports)
        except Exception as error:
            if not self._stopping:
                self._crashed(error)
