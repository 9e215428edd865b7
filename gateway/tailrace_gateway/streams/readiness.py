"""Whether a request to this gateway would get through: to an engine, through a pipeline, and back."""

from collections.abc import Callable
from dataclasses import dataclass

from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.streams.transport import StreamTransport
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.follower import Follower
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_schemas.records.heartbeats import Heartbeat
from tailrace_schemas.records.ids import member_lane

_NEEDED = (Topic.REQUESTS, Topic.TOKENS, Topic.CLEAN)


@dataclass
class Readiness:
    cluster: Cluster
    presence: Presence
    catalog: ModelCatalog
    transport: StreamTransport
    # This says why stored data cannot be served yet. A database that is down is no reason: chats go on.
    why_storage_is_opening: Callable[[], str | None]
    # This is set once the process has joined the cluster.
    clean: Follower | None = None

    def why_no_requests(self) -> str | None:
        """Return why the process accepts no requests at all, or None."""
        return self.presence.clock.problem or (None if self.clean else "waiting for Kafka")

    def why_unavailable(self) -> str | None:
        """Return why even stored responses, files and batches are unavailable. They need no engine."""
        return (
            self.why_no_requests()
            or self.presence.heartbeat_problem()
            or self._why_kafka_unusable()
            or self.why_storage_is_opening()
        )

    def why_not_ready(self) -> str | None:
        if reason := self.why_unavailable():
            return reason
        roster = self.presence.roster
        engines = [beat for model in self.catalog.models() for beat in roster.engines(model.name)]
        if not engines:
            problem = self.cluster.problem(Topic.MODELS) or self.catalog.load_problem()
            has_prefill = any(beat.engine_role == "prefill" for beat in roster.alive("engine"))
            return problem or ("waiting for a decode engine" if has_prefill else "waiting for an engine")
        if all(engine.stuck for engine in engines):
            return f"every engine is stuck: {engines[0].stuck}"
        return self._why_no_pipeline([engine for engine in engines if not engine.stuck])

    def _why_kafka_unusable(self) -> str | None:
        assert self.clean is not None
        for topic in _NEEDED:
            if problem := self.cluster.problem(topic):
                return problem
        writers = (self.transport.writer, self.transport.bulk_writer)
        return self.clean.why_stuck() or next(filter(None, (one.why_stuck(_NEEDED) for one in writers)), None)

    def _why_no_pipeline(self, engines: list[Heartbeat]) -> str | None:
        workers = self.presence.roster.alive("pipeline")
        for lane in {member_lane(engine.id) for engine in engines}:
            readers = [worker for worker in workers if lane in worker.lanes]
            if not readers:
                return self.cluster.problem(Topic.TOKENS, lane) or "waiting for a pipeline"
            if all(worker.stuck for worker in readers):
                return f"a pipeline worker is stuck: {readers[0].stuck}"
        return None
