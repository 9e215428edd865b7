"""Applies a lane's entries to its streams, in order."""

from collections.abc import Callable
from typing import Any, get_args

from tailrace_pipeline.core.budgeted import BudgetedStream
from tailrace_pipeline.core.ended import EndedStreams
from tailrace_pipeline.core.output import LaneOutput
from tailrace_pipeline.core.records import MetricsRecords
from tailrace_pipeline.core.stream import Stream
from tailrace_pipeline.text import Vocabulary
from tailrace_runtime.encoding.records import BadRecord, validate
from tailrace_runtime.encoding.runs import encode_runs
from tailrace_runtime.errors import UserError
from tailrace_runtime.events import error_event
from tailrace_runtime.formats import UnknownFormat
from tailrace_runtime.formats.fingerprint import parser_fingerprint
from tailrace_runtime.guards.rule_set import NO_RULES, RuleSet
from tailrace_schemas.base import VERSION
from tailrace_schemas.records import tokens as entries
from tailrace_schemas.records.clean import UNNUMBERED
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.snapshots import Snapshot, StreamState
from tailrace_schemas.records.tokens import Failure, StreamEntry

# The models in the union `AnyEntry`, by their `type`.
_MODELS: dict[str, type[StreamEntry]] = {
    model.model_fields["type"].default: model
    for model in get_args(get_args(entries.AnyEntry)[0])
    if model is not entries.Step
}
# These entries, and the steps, are what a budget must pay for.
_OUTPUT = (entries.Accepted, entries.PromptLogprobs, entries.Pooled, entries.Ended)
_INTERNAL = Failure(code="pipeline_error", message="The pipeline could not process this stream.")
_NO_MODEL = Failure(code="model_unavailable", message="The pipeline has no tokenizer for this model.")
_NO_RULES = Failure(code="guards_unavailable", message="The pipeline does not have this stream's guards.")
_DIVERGED = Failure(
    code="parser_changed",
    message="The stream reached a worker whose parsers or stages differ from those that it began with.",
)
_FATAL = Failure(
    code="too_many_attempts", message="The request was given up, since it kills each worker that reads it."
)
_LOST = Failure(code="engine_lost", message="The engine was lost before the request was in the log.")
_STALE = Failure(
    code="request_stale",
    message="The request reached the pipeline over a minute late, or the gateway's clock is behind.",
    status=503,
)


class LaneState:
    def __init__(
        self,
        vocabulary: Callable[[str], Vocabulary | None],
        rules: Callable[[str], RuleSet | None] = lambda _: None,
    ) -> None:
        """Create an empty lane. The two functions look up what a stream names by a hash."""
        self.streams: dict[str, Stream] = {}
        self.out = LaneOutput()
        self.records = MetricsRecords(self.out)
        # These streams kill any worker that parses them, so they fail as soon as they are opened or restored.
        self.fatal: set[str] = set()
        # The offset of the record whose entries are being applied.
        self.offset = 0
        self._vocabulary, self._rules = vocabulary, rules
        self._ended = EndedStreams()

    def apply(self, entry: Any) -> None:
        """Apply an entry. Errors go to `out.problems` instead of raising, and affect only their stream."""
        try:
            kind = entry["type"]
            if kind == "step":
                self._step(entry["rows"], entry["t"] + 0.0, entry.get("engine"))
            elif kind in _MODELS:
                self.out.is_urgent |= kind != "delivered"
                self._apply(validate(_MODELS[kind], entry))
            else:
                raise BadRecord(f"unknown entry type {kind!r:.40}")
        except Exception as error:
            self.out.problems.append(error)

    def snapshot(self, next_offset: int) -> dict[str, Any]:
        """Return a `Snapshot` dict. It shares lists with the streams, so encode it before the next entry."""
        return {
            "v": VERSION,
            "next_offset": next_offset,
            "streams": [stream.state() for stream in self.streams.values()],
            "ended": list(self._ended.ids),
            "horizon": self._ended.horizon,
            "ended_at": self._ended.times,
            "undelivered": [waiting.model_dump() for waiting in self.records.undelivered.values()],
            "fatal": sorted(self.fatal),
        }

    def restore_ended(self, snapshot: Snapshot) -> None:
        self._ended = EndedStreams(snapshot.ended, snapshot.horizon, snapshot.ended_at)
        self.records.restore(snapshot.undelivered)
        self.fatal.update(snapshot.fatal)

    def restore_stream(self, state: StreamState) -> None:
        stream, failure = self._create(state.opened, state.lanes[0])
        if not stream.restore(state) or failure:
            t = max([state.opened.t, *(choice.last_t for choice in state.choices)])
            stream.force_fail(failure or _DIVERGED, t)
            self._retire(stream, t)

    def force_fail_all(self, failure: Failure, t: float) -> None:
        """Fail every stream. Call this when Kafka has lost their log, so that no entry can end them."""
        for stream in list(self.streams.values()):
            stream.force_fail(failure, t)
            self._retire(stream, t)
        for stream_id in list(self.records.undelivered):
            self.records.release(stream_id)

    def _step(self, rows: list[Any], t: float, engine: str | None) -> None:
        find = self.streams.get
        for row in rows:
            stream = None
            try:
                stream = find(row[0])
                if stream is None or stream.attempt != row[1]:
                    self._note_stray(engine, row[0], row[1])
                    continue
                stream.take(row, t)
            except Exception as error:
                self.out.problems.append(error)
                if stream is None:
                    continue
                stream.fail(_INTERNAL, t, release=False)
            if stream.over:
                self._retire(stream, t)

    def _apply(self, entry: StreamEntry) -> None:
        stream = self.streams.get(entry.id)
        if isinstance(entry, entries.Opened | entries.Abandoned):
            if stream is None and entry.id not in self._ended.ids:
                self._begin(entry)
        elif isinstance(entry, entries.Watched) and stream is None:
            self.out.events[entry.lane].append((entry.id, UNNUMBERED, 0, "absent", None))
        elif entry.id in self.records.undelivered and _is_gateways_last_entry(entry):
            self.records.release(entry.id, entry.error if isinstance(entry, entries.Failed) else None)
        elif stream is None or getattr(entry, "attempt", None) not in (None, stream.attempt):
            if isinstance(entry, entries.Accepted):
                self._note_stray(entry.engine, entry.id, entry.attempt)
        elif isinstance(stream, BudgetedStream) and _is_output(entry) and stream.must_park:
            stream.park(entry.model_dump())
        elif isinstance(stream, BudgetedStream) and isinstance(entry, entries.Granted):
            self._grant(stream, entry)
        else:
            try:
                _apply_to_stream(stream, entry)
            except Exception as error:
                self.out.problems.append(error)
                stream.fail(_INTERNAL, entry.t, release=False)
            if stream.over:
                self._retire(stream, entry.t)

    def _grant(self, stream: BudgetedStream, grant: entries.Granted) -> None:
        if grant.tokens < stream.granted:
            return
        for entry in stream.take_grant(grant):
            self.apply(entry)
        if grant.is_last and stream.parked and not stream.over:
            stream.run_out(grant)
            if stream.over:
                self._retire(stream, grant.t)

    def _begin(self, entry: entries.Opened | entries.Abandoned) -> None:
        if not (address := stream_address(entry.id)):
            raise BadRecord(f"not a stream id: {entry.id!r:.80}")
        renewed = entry.renewed if isinstance(entry, entries.Opened) else None
        events = self.out.events[address.clean_lane]
        if (renewed or address.created_ms) <= self._ended.horizon:
            # If the stream has run before, its readers drop this event as a repeat.
            events.append((entry.id, 0, *error_event(_STALE, entry.t)))
        elif isinstance(entry, entries.Opened):
            self._open(entry, address.clean_lane)
        else:
            error = error_event(entries.ABANDONED, entry.t)
            events.append((entry.id, 0, *error))
            self.out.results.append((entry.id, encode_runs([error])))
            self._ended.add(entry.id, address.created_ms, 0, is_renewed=False)

    def _open(self, opened: entries.Opened, clean_lane: int) -> None:
        stream, failure = self._create(opened, clean_lane)
        stream.first_offset = self.offset
        if opened.failure:
            stream.fail(opened.failure, opened.t)
        elif failure:
            # A previous worker may have been able to parse the stream, and may have sent events.
            stream.force_fail(failure, opened.t)
        if stream.over:
            self._retire(stream, opened.t)

    def _create(self, opened: entries.Opened, clean_lane: int) -> tuple[Stream, Failure | None]:
        failure = _FATAL if opened.id in self.fatal else opened.failure
        self.fatal.discard(opened.id)
        rules = self._rules(opened.rules_hash) if opened.rules_hash else NO_RULES
        failure = failure or (None if rules else _NO_RULES)
        vocabulary = None if failure else self._vocabulary(opened.model_hash)
        try:
            kind = BudgetedStream if opened.budgeted else Stream
            stream = kind(opened, clean_lane, vocabulary, self.out, rules or NO_RULES)
            if vocabulary is None:
                failure = failure or _NO_MODEL
            elif opened.parser_fingerprint not in (None, parser_fingerprint(opened.parsing)):
                failure = _DIVERGED
        except UserError as error:
            # For example, the format or the stage comes from a plug-in that this worker lacks.
            stream = Stream(opened, clean_lane, None, self.out)
            code = "unknown_parser" if isinstance(error, UnknownFormat) else _NO_RULES.code
            failure = Failure(code=code, message=str(error))
        self.streams[opened.id] = stream
        return stream, failure

    def _retire(self, stream: Stream, t: float) -> None:
        del self.streams[stream.id]
        self.records.add(stream)
        opened, address = stream.opened, stream_address(stream.id)
        gateway_t = opened.renewed or (address.created_ms if address else 0)
        # A replay has the times of only one clock.
        engine_t = 0 if opened.replayed else stream.accepted_t or 0
        # A renewed stream's id does not show its age, so the stream is remembered from its end.
        since = max(t, gateway_t) if opened.renewed else gateway_t
        self._ended.add(stream.id, since, min(gateway_t, engine_t), is_renewed=bool(opened.renewed))

    def _note_stray(self, engine: str | None, stream_id: str, attempt: int) -> None:
        if engine:
            self.out.strays.add((engine, stream_id, attempt))


def _is_output(entry: StreamEntry) -> bool:
    """A hand-over counts too, so that no decode engine begins a stream that its budget refuses."""
    return isinstance(entry, _OUTPUT) or (isinstance(entry, entries.Fenced) and entry.reason == "prefilled")


def _is_gateways_last_entry(entry: StreamEntry) -> bool:
    """Return whether this is a gateway's last entry for a stream. Other writers' failures name an attempt."""
    is_gateways_failure = isinstance(entry, entries.Failed) and entry.attempt is None
    return is_gateways_failure or isinstance(entry, entries.Delivered | entries.Cancelled)


def _is_about_a_lost_engine(entry: StreamEntry) -> bool:
    if isinstance(entry, entries.Failed):
        return entry.attempt is not None and entry.error.code != "deadline_exceeded"
    return isinstance(entry, entries.Fenced)


def _apply_to_stream(stream: Stream, entry: StreamEntry) -> None:
    # A stream that only waits for verdicts has all that its engine had to give.
    if not stream.needs_engine and _is_about_a_lost_engine(entry):
        return
    match entry:
        case entries.Accepted():
            stream.take_accepted(entry)
        case entries.Ended():
            stream.end_choice(entry.choice, entry.position, entry.reason, entry.t)
        case entries.Cached():
            stream.cached.setdefault(entry.prompt, entry.tokens)
        case entries.Measured() if stream.accepted_t is None:
            stream.measured = entry.prompt_tokens
        case entries.PromptLogprobs():
            stream.take_prompt_logprobs(entry)
        case entries.Pooled():
            stream.take_pooled(entry)
        case entries.Failed() if entry.attempt is not None and entry.error == entries.RECORDS_LOST:
            # This answers a probe. The end that the engine has sent may be among the parked entries.
            if not stream.parked:
                stream.force_fail(entry.error, entry.t)
        case entries.Failed():
            stream.fail(entry.error, entry.t)
        case entries.Cancelled():
            stream.cancel(entry.reason, entry.t)
        case entries.Fenced() if stream.opened.request is None:
            stream.fail(_LOST, entry.t)
        case entries.Fenced():
            stream.move(entry)
        case entries.Delivered():
            # Its gateway has stopped following it, and will confirm nothing more.
            stream.opened = stream.opened.model_copy(update={"confirms_delivery": False})
        case entries.Judged():
            stream.take_verdict(entry)
        case entries.Isolation():
            stream.take_isolation(entry)
        case entries.Watched() if stream.history is not None:
            stream.watch(entry.lane)
