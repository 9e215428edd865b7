"""The largest batch, through two of each service: half of it, all of it, and all of it with kills."""

import contextlib
import json
import time
from collections import Counter, defaultdict

import openai

from benchmarks.queue import STEP_MS, Figure, add_engine
from tailrace_agents.backends.script import FILLER
from tests.harness import wait_for
from tests.harness.calls import CHAT
from tests.harness.processes import peak_mb
from tests.integration.api.helpers import openai_client
from tests.integration.dispatch.batches import ENDED, line, results, said

LINE_BYTES = 4000
KILLS, MOST_MB = 20, 400
ROLES = ("dispatchers", "gateways", "pipelines", "engines", "broker", "postgres")


def kills(stack, rng, options):
    for _ in range(2):
        add_engine(stack, options.model), stack.add_pipeline()
        stack.add_gateway(*stack.files_flags), stack.add_dispatcher(*stack.files_flags)
    run = Run(stack.wait_ready(), {"broker": options.broker, "postgres": options.postgres}, rng)
    lines = options.lines
    half, whole = run.batch(lines // 2, []), run.batch(lines, [])
    value = f"{half:.0f} s and {whole:.0f} s"
    yield Figure(f"{lines // 2} and {lines} lines", value, 0.4 <= half / whole <= 0.6)

    roles = [ROLES[number % len(ROLES)] for number in range(KILLS)]
    rng.shuffle(roles)
    seconds = run.batch(lines, zip(sorted(rng.sample(range(lines * 9 // 10), KILLS)), roles, strict=True))
    yield Figure(
        f"{lines} lines with kills", f"{seconds:.0f} s; {dict(run.killed)}", run.killed.total() == KILLS
    )
    for role, peak in run.peaks.items():
        yield Figure(f"Peak memory of {role}", f"{peak:.0f} MB", peak <= MOST_MB)
    wrong = run.wrong_lines()
    yield Figure(
        "Lines without exactly one right result and one record", f"{len(wrong)} {wrong[:5]}", not wrong
    )
    crashed = [service.log_file.stem for service in stack.services if service.returncode is not None]
    yield Figure("Processes that exited by themselves", str(crashed), not crashed)


def write_file(path, lines):
    """No two prompts begin alike, so no cache helps. A line's answer is its `custom_id`."""
    with path.open("w") as file:
        for name in map(str, range(lines)):
            room = LINE_BYTES - len(json.dumps(line(name, prompt=name, step_ms=STEP_MS))) - 1
            print(json.dumps(line(name, prompt=name + (FILLER * 30)[:room], step_ms=STEP_MS)), file=file)
    return path


class Run:
    def __init__(self, stack, servers, rng):
        self._stack, self._servers, self._rng = stack, servers, rng
        self._clients = [openai_client(gateway.url) for gateway in stack.gateways]
        self._batches = []
        self.killed, self.peaks = Counter(), Counter()

    def batch(self, lines, plan):
        """Returns the seconds from upload to end. `plan` has pairs of a count of answers and a role."""
        client, path = self._clients[0], write_file(self._stack.folder / "requests.jsonl", lines)
        began = time.monotonic()
        with path.open("rb") as content:
            file = client.files.create(file=content, purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        for answers, role in plan:
            self._until(batch, answers)
            self._kill(role)
        self._batches.append((self._until(batch, lines + 1), lines))
        self._note_peaks()
        return time.monotonic() - began

    def _until(self, batch, answers):
        """Until it has so many, or has ended."""

        def look():
            with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
                now = self._rng.choice(self._clients).batches.retrieve(batch.id)
                return now if now.request_counts.completed >= answers or now.status in ENDED else None

        return wait_for(look, "the batch to get on", timeout=1800, interval=0.5)

    def _kill(self, role):
        self._note_peaks()
        victim = self._servers.get(role) or self._rng.choice(getattr(self._stack, role))
        assert victim.returncode is None, victim.log[-4000:]
        victim.restart()
        self.killed[role] += 1
        if role in self._servers:
            victim.wait_until(victim.is_ready, f"{role} to be back", 300)

    def _note_peaks(self):
        for role in ("dispatchers", "gateways"):
            for service in getattr(self._stack, role):
                self.peaks[role] = max(self.peaks[role], peak_mb(service.pid))

    def wrong_lines(self):
        records = defaultdict(set)
        for record in self._stack.records("metrics"):
            fields = json.loads(record.value)
            records[fields["batch_id"], fields["custom_id"]].add(record.value)
        wrong = []
        for batch, lines in self._batches:
            answers = results(self._clients[0], batch.output_file_id)
            wrong += sorted(answers.keys() ^ set(map(str, range(lines))))
            for name, answer in answers.items():
                bills = [json.loads(value) for value in records[batch.id, name]]
                wanted = [(answer["response"]["request_id"], "completed")]
                if said(answer) != name or [(one["request_id"], one["status"]) for one in bills] != wanted:
                    wrong.append(name)
        return wrong
