"""Runs the real services in simulated processes, and restarts each that ends, as a supervisor would."""

import asyncio
import fcntl
import os
import random
import secrets
import tempfile
from functools import partial
from types import SimpleNamespace

import obstore.store

import tailrace_pipeline.main
import tailrace_pipeline.usage
from tailrace_agents import main as engine_main
from tailrace_agents.backends import common as backend_common
from tailrace_agents.transport import crashes
from tailrace_gateway import app as gateway_app
from tailrace_gateway import dispatcher_app, offload
from tailrace_gateway.prompting import tokenizer
from tailrace_gateway.storage import objects
from tailrace_gateway.streams import chains
from tailrace_runtime import clock
from tailrace_runtime.guards.answering import Answerer
from tailrace_runtime.kafka import clients as real_clients
from tailrace_runtime.membership import locks
from tailrace_runtime.service import settings as options
from tailrace_runtime.service.lifecycle import Service
from tests.simulation import clients
from tests.simulation.database import simulate_database
from tests.simulation.faust import MemoryFaustApp
from tests.simulation.log import Log
from tests.simulation.network import Network
from tests.simulation.scheduler import Process, Scheduler
from tests.simulation.scripts import FLAGGED, GUARDS
from tests.simulation.sockets import KEY
from tests.simulation.tool_loops import SERVERS, simulate_mcp

ROLES = ("gateway", "pipeline", "engine", "dispatcher")
REQUEST_TIMEOUT_S = 150
# One seed in this many has prefill engines.
SPLIT_EVERY = 3


def simulate(seed):
    """Replaces the outside world for the rest of this operating-system process, and returns its network."""
    scheduler = Scheduler(seed)
    network = clients._Client.network = Network(scheduler, Log(scheduler))
    scheduler.take_over_clocks()
    scheduler.process_globals = [
        (clock, "_trusted_offset_ns", lambda: None),
        (offload, "_THREAD_LIMIT", lambda: offload._PerKeyLimit(2)),
        (tempfile, "tempdir", lambda: None),
    ]
    random.seed(seed)
    secrets.token_bytes = lambda size=None: scheduler.rng.randbytes(size or 32)
    real_clients.AIOKafkaAdminClient = clients.Admin
    real_clients.AIOKafkaProducer, real_clients.AIOKafkaConsumer = clients.Producer, clients.Consumer
    tailrace_pipeline.main.FaustApp = tailrace_pipeline.usage.FaustApp = MemoryFaustApp
    backend_common.threading = SimpleNamespace(Thread=lambda target, **_: SimpleNamespace(start=target))
    # Loading the second tokenizer library would take a tenth of a run.
    tokenizer.load_fast_tokenizer = lambda *_: None
    # The prompts are short, and most should name an earlier one.
    chains.SHORTEST_PREFIX = 4
    store = _ObjectStore(scheduler.rng)
    objects._open = lambda url: store
    simulate_database(network)
    simulate_mcp(network)

    async def moderate(_, moderator, texts):
        await asyncio.sleep(2 * scheduler.rng.random() ** 3)
        return [FLAGGED in text for text in texts]

    Answerer.moderate = moderate

    def flock(descriptor, operation):
        fcntl.flock(descriptor, operation)
        scheduler.current.at_exit[partial(os.close, descriptor)] = None

    locks.fcntl = SimpleNamespace(flock=flock, LOCK_EX=fcntl.LOCK_EX, LOCK_NB=fcntl.LOCK_NB)

    return network


class Machine:
    """A place where one process of a role runs. Its temporary folder and its clock outlive the process."""

    def __init__(self, network, role, number, folder, /, **settings):
        self._network, self._scheduler = network, network.scheduler
        self.role, self.name = role, f"{role}-{number}"
        self._folder = folder / self.name
        self._folder.mkdir()
        self._settings = settings
        self.clock_error_s = 0
        self.restart_after_s = 1
        # Dead processes stay here too.
        self.processes = []
        # Why a process exited although nobody had asked it to.
        self.crashes = []
        self.start()

    @property
    def process(self):
        return self.processes[-1]

    @property
    def link(self):
        return self._network.link(self.process)

    def start(self):
        process = self._new_process(f"{self.name}.{len(self.processes)}")
        self.processes.append(process)
        process.at_exit[lambda: self._scheduler.later(self.restart_after_s, self.start)] = None
        process.start(self._run(process))

    def set_clock(self, error_s):
        self.clock_error_s = self.process.clock_error_s = error_s

    def _new_process(self, name):
        process = Process(self._scheduler, name)
        process.clock_error_s = self.clock_error_s
        process.globals[-1] = str(self._folder)
        return process

    async def _run(self, process):
        kind, serve = {
            "gateway": (partial(options.GatewaySettings, port=0), gateway_app.serve),
            "dispatcher": (options.DispatcherSettings, dispatcher_app.dispatch),
            "pipeline": (options.PipelineSettings, tailrace_pipeline.main.serve),
            "engine": (options.EngineSettings, self._serve_engine),
        }[self.role]
        settings = kind(**self._settings)
        try:
            await Service(settings).run(lambda service: serve(service, settings))
        except Exception as error:
            self.crashes.append(error)
        process.kill()

    async def _serve_engine(self, service, settings):
        reporter = _CrashReporter(settings)
        asyncio.get_running_loop().at_exit[partial(self._run_watcher, reporter, settings)] = None
        await engine_main.serve(service, settings, reporter)

    def _run_watcher(self, reporter, settings):
        """In half of all deaths, the watcher dies too."""
        if reporter.engine_id and self._scheduler.rng.random() < 0.5:
            self._new_process(f"{self.name}.watcher").start(crashes._publish(reporter.engine_id, settings))


class _CrashReporter(crashes.CrashReporter):
    """The real one forks its watcher."""

    def __init__(self, settings):
        self._settings, self._lock, self.engine_id = settings, locks.ProcessLock(settings, "engine"), ""

    def _write_to_watcher(self, line):
        self.engine_id = line


class _ObjectStore:
    """obstore's store in memory, through its blocking calls, since its others use threads."""

    def __init__(self, rng):
        self._rng, self._store = rng, obstore.store.MemoryStore()

    async def put_async(self, path, content, **_):
        if not isinstance(content, bytes):
            content = b"".join([chunk async for chunk in content])
        await self._call("put", path, content)

    async def get_async(self, path):
        content = (await self._call("get", path)).bytes()
        return SimpleNamespace(bytes_async=partial(asyncio.sleep, 0, content))

    async def list(self, folder, **_):
        yield (await self._call("list", folder)).collect()

    def __getattr__(self, name):
        if not name.endswith("_async"):
            raise AttributeError(name)
        return partial(self._call, name.removesuffix("_async"))

    async def _call(self, method, *args, **options):
        await asyncio.sleep(self._rng.random() / 50)
        return getattr(self._store, method)(*args, **options)


def start_cluster(network, folder, model, seed):
    """Starts two processes of each role. Some runs add a third engine, guards, a budget or split prefill."""
    rng = network.scheduler.rng
    network.retention_s = rng.choice([0, 0, 20, 3600])
    common = {
        "kafka": "simulated:1",
        "lanes": rng.choice([1, 2, 2, 4]),
        "retention_hours": network.retention_s / 3600,
    }
    storing = common | {"database_url": f"sqlite:///{folder}/unused"}
    streams = storing | {"files_url": "s3://simulated", "request_timeout": REQUEST_TIMEOUT_S}
    streams["mcp_servers_file"] = folder / "servers.toml"
    streams["mcp_servers_file"].write_text(SERVERS)
    network.is_guarded = rng.random() < 0.4
    if network.is_guarded:
        (folder / "guards.toml").write_text(GUARDS)
        streams["guards_file"] = folder / "guards.toml"
    if rng.random() < 0.4:
        # The budget is never spent, but an outage of the database outlasts a worker's slice of it.
        (folder / "keys.toml").write_text(f'[team]\nkey = "{KEY}"\ntokens_per_month = 1_000_000')
        streams["api_keys_file"] = folder / "keys.toml"
    engine = common | {
        **{"engine": "script", "model": str(model), "served_model_name": ["m"], "model_version": "1"},
        **{"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "max_num_seqs": rng.choice([32, 256])},
    }
    settings = {"gateway": streams, "dispatcher": streams, "pipeline": storing, "engine": engine}
    counts = dict.fromkeys(ROLES, 2) | {"engine": rng.choice([2, 3])}
    # The seed itself decides this, since a draw would shift all later ones in the other runs.
    if is_split := seed % SPLIT_EVERY == SPLIT_EVERY - 1:
        streams["split_prefill_tokens"], engine["role"] = 1, "decode"
    places = [(role, number, settings[role]) for role in ROLES for number in range(counts[role])]
    # Reading takes a while, so that faults strike before, during and after a hand-over.
    prefill = engine | {"role": "prefill", "script_prefill_rate": 1000}
    places += [("engine", counts["engine"] + number, prefill) for number in range(2 * is_split)]
    return [Machine(network, role, number, folder, **own) for role, number, own in places]
