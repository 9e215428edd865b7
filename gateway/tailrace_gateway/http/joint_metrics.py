"""Serves `/metrics` for a gateway with several workers, by adding up the metrics of all of them.

prometheus-client's own multiprocess mode does not support gauges that are computed when they are read.
"""

import asyncio
import contextlib
import operator
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

ANSWER_WAIT_S = 2
# These gauges measure the same thing in every worker. All other metrics are summed.
_NOT_SUMMED: dict[str, Callable[[float, float], float]] = {
    "tailrace_gateway_ready": min,
    "tailrace_database_up": min,
    "tailrace_live_members": max,
    "tailrace_lag_records": max,
    **{f"tailrace_bad_{name}_file": max for name in ("keys", "guards", "prices", "routes", "mcp_servers")},
    "process_start_time_seconds": min,
    "python_info": max,
}


def socket_of(folder: Path, pid: int) -> Path:
    """Return the path of a worker's socket, which exists once the worker is serving."""
    return folder / f"{pid}.socket"


class JointMetrics:
    """Has each worker save its metrics on request. A dead worker's counters are kept, so sums never fall."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._socket = folder, socket_of(folder, os.getpid())

    async def start(self) -> None:
        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._save()
            writer.close()

        self._server = await asyncio.start_unix_server(answer, self._socket)

    async def exposition(self) -> bytes:
        self._save()
        others = set(self._folder.glob("*.socket")) - {self._socket}
        await asyncio.gather(*map(_ask, others))
        return await asyncio.to_thread(generate_latest, _Sum(self._folder, own=self._socket.stem))

    def _save(self) -> None:
        draft = self._socket.with_suffix(".draft")
        draft.write_bytes(generate_latest())
        draft.replace(self._socket.with_suffix(".metrics"))


async def _ask(socket: Path) -> None:
    """Ask a worker to save its metrics. If it is too busy to answer, its last saved ones are used."""
    with contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(ANSWER_WAIT_S):
                reader, writer = await asyncio.open_unix_connection(socket)
                with contextlib.closing(writer):
                    await reader.read()
        except ConnectionRefusedError:
            socket.unlink()


class _Sum(Collector):
    def __init__(self, folder: Path, own: str) -> None:
        self._folder, self._own = folder, own

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        values: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
        for file in sorted(self._folder.glob("*.metrics")):
            is_alive = file.stem == self._own or file.with_suffix(".socket").exists()
            for family in text_string_to_metric_families(file.read_text()):
                if family.type == "gauge" and not is_alive:
                    continue
                families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                joined, join = values.setdefault(family.name, {}), _NOT_SUMMED.get(family.name, operator.add)
                for sample in family.samples:
                    key = (sample.name, tuple(sample.labels.items()))
                    joined[key] = join(joined[key], sample.value) if key in joined else sample.value
        for name, family in families.items():
            for (sample_name, labels), value in values[name].items():
                family.add_sample(sample_name, dict(labels), value)
        return families.values()
