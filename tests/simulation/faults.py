"""The faults. Each lasts for some seconds, after which the machine is sound again."""

from dataclasses import dataclass

KINDS = (
    "kill",
    "stop",
    "freeze",
    "delay",
    "repeat",
    "cut",
    "outage",
    "database outage",
    "rebalance",
    "lost tail",
    "wrong clock",
)
_WEIGHTS = (8, 2, 4, 2, 2, 2, 0.5, 1.5, 1, 1, 1)
LOSABLE_TOPICS = ("tokens", "tokens", "clean", "clean", "requests", "snapshots", "heartbeats")
CLOCK_ERRORS_S = (-86_400, -3600, -120, -20, -5, 5, 20, 120, 3600, 40 * 86_400)


@dataclass
class Fault:
    kind: str
    # This is a machine, a topic's lane, a consumer group, `kafka` or `database`.
    target: str
    began: float
    ended: float
    detail: object = ""

    def __str__(self):
        return f"{self.began:.2f} to {self.ended:.2f}: {self.kind} {self.target} {self.detail}"


class Faults:
    def __init__(self, network, machines, kinds=KINDS):
        self._network, self._scheduler, self._rng = network, network.scheduler, network.scheduler.rng
        self._machines, self._kinds = machines, kinds
        self.history = []

    def schedule(self, count, seconds):
        weights = [_WEIGHTS[KINDS.index(kind)] for kind in self._kinds]
        for kind in self._rng.choices(self._kinds, weights, k=count):
            self._scheduler.later(self._rng.uniform(0, seconds), self._inject, kind)

    def _inject(self, kind):
        """A machine has one fault at a time, and the cluster one wrong clock. Other faults overlap freely."""
        now, seconds = self._scheduler.now, self._rng.choice([0.2, 1, 3, 8, 12]) * self._rng.uniform(0.7, 1.3)
        active = [fault for fault in self.history if fault.ended + 0.1 > now]
        free = [
            one
            for one in self._machines
            if not one.process.is_dead and all(one.name != f.target for f in active)
        ]
        if not free or (
            kind.endswith(("outage", "wrong clock")) and any(kind in fault.kind for fault in active)
        ):
            self._scheduler.later(1, self._inject, kind)
            return
        machine = self._rng.choice(free)
        fault = Fault(kind, machine.name, now, now + seconds)
        self.history.append(fault)
        if heal := getattr(self, f"_{kind.replace(' ', '_')}")(fault, machine, seconds):
            self._scheduler.later(seconds, heal)

    def _kill(self, fault, machine, seconds):
        machine.restart_after_s = seconds
        machine.process.kill()

    def _stop(self, fault, machine, seconds):
        machine.restart_after_s = seconds
        machine.process.terminate()

    def _freeze(self, fault, machine, seconds):
        machine.process.is_frozen = True
        return machine.process.thaw

    def _delay(self, fault, machine, seconds):
        fault.detail = self._rng.choice([0.1, 1, 4])
        return _set(machine.link, "most_delay_s", fault.detail, 0)

    def _repeat(self, fault, machine, seconds):
        return _set(machine.link, "share_of_resets", 0.2, 0)

    def _cut(self, fault, machine, seconds):
        return _set(machine.link, "is_cut", True, False)

    def _outage(self, fault, machine, seconds):
        fault.target = "kafka"
        return _set(self._network, "is_kafka_down", True, False)

    def _database_outage(self, fault, machine, seconds):
        fault.target = "database"
        return _set(self._network, "is_database_down", True, False)

    def _rebalance(self, fault, machine, seconds):
        fault.target, fault.ended = "tailrace.pipeline", fault.began
        self._network.log.groups[fault.target].rebalance()

    def _lost_tail(self, fault, machine, seconds):
        topic = self._rng.choice(LOSABLE_TOPICS)
        partitions = self._network.log.topics[f"tailrace.{topic}"]
        lane = self._rng.randrange(len(partitions))
        lost = partitions[lane].lose_tail(seconds / 3)
        fault.target, fault.ended, fault.detail = f"{topic}[{lane}]", fault.began, f"{len(lost)} records"
        fault.began -= seconds / 3

    def _wrong_clock(self, fault, machine, seconds):
        fault.detail = self._rng.choice(CLOCK_ERRORS_S)
        machine.set_clock(fault.detail)
        if self._rng.random() < 0.3:
            fault.kind = "kill with a wrong clock"
            self._kill(fault, machine, seconds / 4)
        return lambda: machine.set_clock(0)


def _set(target, name, value, afterwards):
    setattr(target, name, value)
    return lambda: setattr(target, name, afterwards)
