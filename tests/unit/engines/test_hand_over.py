"""A decode engine uses a hand-over once, and only while the prefill engine is sure to have the cache."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest

from tailrace_agents.backends import choose_backend
from tailrace_agents.backends.base import Backend, RunningChoice
from tailrace_agents.scheduling import runner
from tailrace_agents.transport.frames import FrameSender
from tailrace_agents.transport.reporter import LaneReporter
from tailrace_runtime.clock import now_ms
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tailrace_schemas.records.job import Job, Sampling
from tailrace_schemas.records.tokens import HandOver


class SilentBackend(Backend):
    """It gives no token, and notes whether each choice came with a hand-over."""

    async def start(self):
        self.added, self.aborted = asyncio.Queue(), []

    async def add(self, generations):
        self.added.put_nowait(generations[0].hand_over is not None)

    def abort(self, generation):
        self.aborted.append(generation)

    async def stop(self):
        pass


async def begin(valid_ms):
    writer = SimpleNamespace(add_to_frame=lambda *_: None)
    reporter = LaneReporter(writer, pytest.fail)
    reporter.frames = FrameSender(writer, "engine", 0)
    backend = SilentBackend(EngineSettings(), SimpleNamespace(pooler=None), reporter)
    await backend.start()
    choice = RunningChoice("s", 1, 0, Job(prompts=[""], sampling=Sampling(max_tokens=5)), array("I", [1]))
    choice.hand_over = HandOver(kv_transfer_params={"blocks": [7]}, expires=now_ms() + valid_ms)
    await runner.ChoiceRunner("engine", backend, reporter, asyncio.create_task).begin([choice], 0)
    return backend, choice


async def test_an_expired_hand_over_never_reaches_the_back_end():
    backend, _ = await begin(valid_ms=-1)
    assert await backend.added.get() is False


async def test_a_fetch_that_stalls_is_given_up_and_the_prompt_is_read(monkeypatch):
    monkeypatch.setattr(runner, "FETCH_TIMEOUT_S", 0)
    backend, choice = await begin(valid_ms=3_600_000)
    assert [await backend.added.get(), await backend.added.get()] == [True, False]
    assert backend.aborted == [choice]


@pytest.mark.parametrize("engine", ["transformers", "upstream"])
def test_a_back_end_that_cannot_move_a_cache_takes_no_role(engine):
    with pytest.raises(UserError, match="--role decode needs --engine vllm or script"):
        choose_backend(EngineSettings(engine=engine, role="decode"))
