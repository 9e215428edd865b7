"""Decides when the lanes' output is written. A write costs the same round trips whatever it holds.

Busy engines send their frames at the same ticks. So a busy lane's output waits a moment for that of the
other busy lanes, and each gateway then gets one record for the tick. A stream's start and end never wait.
"""

import asyncio
from collections.abc import Mapping

from tailrace_pipeline.worker.lane import LaneRunner
from tailrace_pipeline.worker.outputs import Outputs
from tailrace_runtime.clock import BUSY_CHOICES

LONGEST_WAIT_S = 0.008


class OutputBatcher:
    def __init__(self, lanes: Mapping[int, LaneRunner], outputs: Outputs) -> None:
        self._lanes, self._outputs = lanes, outputs
        self._waiting: dict[LaneRunner, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, lane: LaneRunner) -> None:
        """Write or schedule the output of a lane that has just applied a frame."""
        # A lane that is behind works through its backlog first, so that frames grow under load.
        if lane.is_catching_up():
            return
        self._waiting[lane] = None
        awaited = (one for one in self._lanes.values() if one not in self._waiting and _is_busy(one))
        if lane.state.out.is_urgent or not _is_busy(lane) or not any(awaited):
            self._write()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LONGEST_WAIT_S, self._write)

    def _write(self) -> None:
        if self._timer:
            self._timer.cancel()
        for lane in self._waiting:
            self._outputs.write_all(lane.take_output(), lane.number)
        self._waiting, self._timer = {}, None


def _is_busy(lane: LaneRunner) -> bool:
    return len(lane.state.streams) >= BUSY_CHOICES
