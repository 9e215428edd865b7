"""Gets the verdicts that stages wait for. Each is written to the lane, and takes effect when read back."""

import asyncio
from collections.abc import Iterator

from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.worker.watchdog import REPEAT_MS
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.guards.answering import Answerer
from tailrace_runtime.guards.moderation import RequestedModerationStage
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.roster import Roster
from tailrace_runtime.stages import Verdict
from tailrace_runtime.stages.chain import Question
from tailrace_schemas.records.clean import UNNUMBERED, ModerationAsk
from tailrace_schemas.records.ids import member_lane
from tailrace_schemas.records.tokens import Opened

# A choice has at most this many questions out at once, so that one fast stream cannot hold up the others.
MAX_CALLS_PER_CHOICE = 8
GATEWAY_CHECK_S = 0.5


class Checks:
    """This is shared by a worker's lanes."""

    def __init__(self, writer: Writer, roster: Roster) -> None:
        self._writer, self._roster = writer, roster
        self.answerer = Answerer()

    async def settle(self, lane: int, opened: Opened, choice: int, question: Question) -> None:
        """Run until cancelled, which happens once a verdict has been read. Kafka may lose one."""
        if isinstance(question.stage, RequestedModerationStage):
            verdict = await self._ask_gateways(opened, choice, question, question.stage.model)
        else:
            verdict = await self.answerer.answer(question)
        while True:
            entry = question.entry(verdict, opened.id, choice, now_ms())
            self._writer.add_to_frame(Topic.TOKENS, lane, encode([entry.model_dump()]))
            await asyncio.sleep(REPEAT_MS / 1000)

    async def _ask_gateways(self, opened: Opened, choice: int, question: Question, model: str) -> Verdict:
        """Only a gateway can start a stream on the cluster's own classifier. It writes the verdict itself."""
        users = [user for user in (opened.user, *opened.other_users) if user]
        ask = ModerationAsk(
            model=model,
            text=question.content,
            number=question.number,
            checksum=question.checksum,
            key_name=opened.key_name,
            users=users,
        )
        asked = None
        for _ in range(round(question.stage.timeout / GATEWAY_CHECK_S)):
            alive = [beat.id for role in ("gateway", "dispatcher") for beat in self._roster.alive(role)]
            if alive and asked not in alive:
                asked = opened.gateway if opened.gateway in alive else alive[0]
                row = (opened.id, UNNUMBERED, choice, "ask", ask.model_dump())
                self._writer.add_to_frame(Topic.CLEAN, member_lane(asked or ""), encode([row]))
            await asyncio.sleep(GATEWAY_CHECK_S)
        return Verdict(question.number, error=f"no answer within {question.stage.timeout:g} s")


class LaneChecks:
    def __init__(self, checks: Checks, lane: int) -> None:
        self._checks, self._lane = checks, lane
        self._tasks: dict[tuple[str, int, str, int], asyncio.Task[None]] = {}

    def update(self, state: LaneState) -> None:
        """Have one task for each open question, and no other."""
        earlier, self._tasks = self._tasks, {}
        for opened, choice, question in _open_questions(state):
            key = opened.id, choice, question.rule, question.number
            task = earlier.pop(key, None)
            self._tasks[key] = task or asyncio.create_task(
                self._checks.settle(self._lane, opened, choice, question)
            )
        for task in earlier.values():
            task.cancel()
        state.out.asking.clear()
        state.out.asking.update(dict.fromkeys(stream_id for stream_id, *_ in self._tasks))

    def cancel_all(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()


def _open_questions(state: LaneState) -> Iterator[tuple[Opened, int, Question]]:
    for stream_id in state.out.asking:
        # A replay brings its verdicts with it.
        if (stream := state.streams.get(stream_id)) and not stream.opened.replayed:
            for choice, question in stream.questions(MAX_CALLS_PER_CHOICE):
                yield stream.opened, choice, question
