"""One run: a cluster starts, serves traffic through faults, settles, and is judged."""

import asyncio
import gc
import json
import logging
import tempfile
import traceback
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tailrace_agents.transport.reporter import LaneReporter
from tailrace_gateway.services import GatewayServices
from tailrace_pipeline.main import Worker
from tailrace_runtime.kafka.topics import TRIMMED
from tailrace_runtime.kafka.trimming import is_filler
from tests.harness.tiny_model import make_tokenizer, write_model
from tests.simulation import sockets
from tests.simulation.faults import Faults
from tests.simulation.machines import REQUEST_TIMEOUT_S, simulate, start_cluster
from tests.simulation.pool import Plan
from tests.simulation.promises import broken_promises, miscounted
from tests.simulation.scheduler import Process
from tests.simulation.traffic import Traffic

START_S = 30
TRIM_S = 150
# Queued work may need several streams, each of which may last until its deadline.
SETTLE_S = 3 * REQUEST_TIMEOUT_S


@dataclass
class Report:
    plan: Plan
    problems: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    outcomes: Counter = field(default_factory=Counter)
    virtual_s: float = 0
    # Two runs that did the same have the same checksum of the log.
    checksum: int = 0

    def __str__(self):
        """Shows the first problem of each kind, after the faults that may explain it."""
        lines = [
            f"seed {self.plan.seed}: {self.virtual_s:.0f} s, log {self.checksum:08x}, {dict(self.outcomes)}"
        ]
        by_kind = defaultdict(list)
        for problem in self.problems:
            by_kind[problem.rpartition("): ")[2][:28]].append(problem)
        if by_kind:
            lines += [
                *map(str, self.faults),
                *(f"{len(same)} like this: {same[0]}" for same in by_kind.values()),
            ]
        return "\n".join(lines)


def run(plan):
    with tempfile.TemporaryDirectory(prefix="tailrace-simulation-") as folder:
        return _Run(plan, Path(folder)).judge()


class _Run:
    def __init__(self, plan, folder):
        # The collector would end generators and clear weak references, at moments that no seed decides.
        gc.disable()
        self._plan, self._report, tokenizer = plan, Report(plan), make_tokenizer()
        self._network = network = simulate(plan.seed)
        self._scheduler = network.scheduler
        _configure_logs(self._scheduler, plan.log)
        for kind in (GatewayServices, Worker, LaneReporter):
            _note_instances(kind)
        self._machines = start_cluster(network, folder, write_model(folder / "model", tokenizer), plan.seed)
        self._clients = Process(self._scheduler, "clients")
        gateways = [machine for machine in self._machines if machine.role == "gateway"]
        self._traffic = Traffic(network, gateways, tokenizer)
        self._faults = Faults(network, self._machines, plan.kinds)

    def judge(self):
        plan, report, scheduler, log = self._plan, self._report, self._scheduler, self._network.log
        began = scheduler.now
        if self._run_until_none(self._unready, START_S, "the cluster did not start"):
            self._clients.start(self._traffic.run(plan.streams, plan.seconds, plan.only_loops))
            self._faults.schedule(plan.faults, plan.seconds)
            self._run_until_none(
                self._unfinished, plan.seconds + SETTLE_S, "promise 5: the traffic did not end"
            )
            self._run_until_none(self._unready, SETTLE_S, "the cluster did not recover")
            self._run_until_none(self._still_held, SETTLE_S, "promise 6: the streams have ended, but")
            wrong_usage = partial(miscounted, self._faults.history, log, self._network.database)
            self._run_until_none(wrong_usage, TRIM_S, "promise 3: usage is wrong")
            if self._network.retention_s < plan.seconds:
                self._run_until_none(self._untrimmed, TRIM_S, "promise 6: the log has not forgotten")
            found = broken_promises(self._traffic.calls, self._faults.history, log, self._network.tool_calls)
            report.problems += [f"promise {number}: {problem}" for number, problem in found]
        errors = [
            (one.name, "exited", error) for one in self._machines for error in one.crashes
        ] + scheduler.errors
        for name, message, error in errors:
            report.problems.insert(
                0, f"{name}: {message}\n{''.join(traceback.format_exception(error)) if error else ''}"
            )
        report.faults, report.virtual_s = self._faults.history, scheduler.now - began
        report.outcomes = Counter(call.outcome for call in self._traffic.calls)
        for topic in sorted(log.topics.keys() - {"tailrace.models"}):
            for record in log.records(topic):
                report.checksum = zlib.crc32(record.value or b"", report.checksum)
        if plan.trace:
            _print_records(log, plan.trace)
        return report

    def _run_until_none(self, look, most_s, complaint):
        give_up_at = self._scheduler.now + most_s
        while (found := look()) and self._scheduler.now < give_up_at:
            self._scheduler.run(self._scheduler.now + 2)
        if found:
            self._report.problems.append(f"{complaint}: {found}")
        return not found

    def _unfinished(self):
        history, now = self._faults.history, self._scheduler.now
        if len(history) < self._plan.faults or any(fault.ended > now for fault in history):
            return "faults"
        return None if self._traffic.has_sent_all and self._traffic.is_idle else "some calls"

    def _unready(self):
        answers = {machine.name: "no answer" for machine in self._machines}

        async def probe(machine):
            response = await sockets.request(machine.process, "GET", "/ready")
            answers[machine.name] = None if response.status == 200 else response.body

        for machine in self._machines:
            self._clients.start(probe(machine))
        self._scheduler.run(self._scheduler.now + 0.1)
        return {name: answer for name, answer in answers.items() if answer is not None}

    def _untrimmed(self):
        """Returns the lanes that still have a record of a stream. A snapshot may list ids that have ended."""
        found = []
        for topic in TRIMMED:
            for lane, partition in enumerate(self._network.log.topics[f"tailrace.{topic}"]):
                kept = [record.value for record in partition.records[partition.start :]]
                if any(
                    b'"opened"' in value if topic == "snapshots" else not is_filler(value) for value in kept
                ):
                    found.append(f"{topic}[{lane}]")
        return found

    def _still_held(self):
        """Returns what the living processes hold for streams, or have yet to write."""
        held = Counter()
        for machine in self._machines:
            for part in machine.process.parts:
                held.update({f"{machine.name} has {name}": count for name, count in _holdings(part).items()})
        return dict(+held)


def _holdings(part):
    if isinstance(part, GatewayServices):
        pools = part.keyring.pools
        counts = {"feeds": len(part.transport.inbox.feeds), "unsent bytes": part.transport.backlog}
        counts["runs"] = len(part.runs._running)
        return counts | {pool.unit: pool.held for pool in (pools.streams, pools.memory, pools.connections)}
    if isinstance(part, Worker):
        states = [lane.state for lane in part._lanes.values()]
        return {
            "streams": sum(len(state.streams) + len(state.records.undelivered) for state in states),
            "unread records": sum(lane.lag for lane in part._lanes.values()),
            "unsent bytes": part._outputs.writer.backlog,
            "grants": len(part._shared.budgets._grantees) + len(part._shared.budgets._unwritten),
            "unstored results": part._outputs.results.backlog,
        }
    return {"choices": len(part.running)}


def _print_records(log, stream_id):
    found = []
    # A snapshot repeats what the other topics say, and may be split into several records.
    for topic, partitions in log.topics.items():
        for lane, partition in enumerate(() if topic.endswith("snapshots") else partitions):
            for record in partition.records + partition.lost:
                if stream_id.encode() in (record.key or b"") + (record.value or b""):
                    where = f"{topic}[{lane}]@{record.offset}" + " (lost)" * (record in partition.lost)
                    value = json.loads(record.value or "{}")
                    items = value.get("events") if not record.key else None
                    items = items or [
                        row for one in value.get("entries", ()) for row in one.get("rows", [one])
                    ]
                    found.append(
                        (record.appended_at, where, [one for one in items if stream_id in str(one)] or value)
                    )
    for at, where, content in sorted(found, key=lambda item: item[0]):
        print(f"{at:.3f} {where} {content}".replace(stream_id, "ID"))


def _configure_logs(scheduler, is_wanted):
    class Printer(logging.Handler):
        def emit(self, record):
            fields = getattr(record, "fields", "")
            if record.exc_info:
                scheduler.errors.append((scheduler.current.name, record.getMessage(), record.exc_info[1]))
            if is_wanted:
                print(f"{scheduler.now:.3f} {scheduler.current.name}: {record.getMessage()} {fields}")

    logging.basicConfig(handlers=[Printer()], level=logging.INFO if is_wanted else logging.ERROR, force=True)


def _note_instances(kind):
    """Lets a run find the parts of a process that hold streams."""
    initialise = kind.__init__

    def noting(self, *args, **options):
        initialise(self, *args, **options)
        asyncio.get_running_loop().parts.append(self)

    kind.__init__ = noting
