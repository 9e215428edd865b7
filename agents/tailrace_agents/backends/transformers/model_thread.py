"""The thread in which a model runs, so that the event loop stays free."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from tailrace_agents.backends.transformers.loading import use_this_thread
from tailrace_agents.backends.transformers.step import Report

Work = TypeVar("Work")


class ModelThread(ABC, Generic[Work]):
    def __init__(
        self, stepped: Callable[[list[Report]], object], crashed: Callable[[BaseException], object]
    ) -> None:
        """Both callbacks run on the model's thread."""
        self._stepped, self._crashed = stepped, crashed
        self._inbox: queue.SimpleQueue[list[Work]] = queue.SimpleQueue()
        self._waiting: list[Work] = []
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, work: list[Work]) -> None:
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
