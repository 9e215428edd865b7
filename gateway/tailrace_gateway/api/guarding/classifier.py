"""Runs a classifier of this cluster for a request's `moderation` field, as a stream of the caller's."""

from collections.abc import Callable, Coroutine
from typing import Any

from tailrace_gateway.api.common.operations import JsonBody
from tailrace_gateway.api.pooling.classifying import ClassifierRequests
from tailrace_gateway.api.pooling.renderers import moderation_results
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import set_current_key
from tailrace_gateway.streams.starter import StreamStarter
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_gateway.types import Caller
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import validate
from tailrace_runtime.guards.moderation import worst_result
from tailrace_schemas.records.clean import ModerationAsk
from tailrace_schemas.records.guards import REQUESTED
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.tokens import Judged


class ClusterClassifier:
    def __init__(
        self,
        requests: ClassifierRequests,
        starter: StreamStarter,
        transport: StreamTransport,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._requests, self._starter, self._transport, self._spawn = requests, starter, transport, spawn

    async def judge(self, model: str, texts: list[str], users: list[str], caller: Caller) -> dict[str, Any]:
        """Return one result of `/v1/moderations` for all the texts. Erasing a user erases this stream too."""
        body = JsonBody({"model": model, "input": texts or [""]}, sum(map(len, texts)))
        generation = await self._requests.create_moderation(body, caller)
        generation.user, generation.other_users = next(iter(users), None), users[1:]
        stream = await self._starter.start(generation, caller)
        try:
            return worst_result(moderation_results(stream.head, await stream.gather()))
        finally:
            self._starter.leave(stream)

    def on_ask(self, stream_id: str, choice: int, payload: Any) -> None:
        """Answer a worker's question about a stream's output, which may be another gateway's stream."""
        if address := stream_address(stream_id):
            self._spawn(
                self._answer(stream_id, address.tokens_lane, choice, validate(ModerationAsk, payload))
            )

    async def _answer(self, stream_id: str, lane: int, choice: int, ask: ModerationAsk) -> None:
        set_current_key(ask.key_name)
        verdict = Judged(
            t=0, id=stream_id, choice=choice, rule=REQUESTED, number=ask.number, checksum=ask.checksum
        )
        try:
            verdict.answer = await self.judge(ask.model, [ask.text], ask.users, Caller(ask.key_name))
        except ApiError as error:
            verdict.error = error.message
        verdict.t = now_ms()
        self._transport.append(lane, verdict)
