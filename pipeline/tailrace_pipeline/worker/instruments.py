"""The pipeline's Prometheus metrics. They omit replays and mirrors, and the latencies omit queued streams."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from tailrace_runtime.service.metrics import GUARD_HITS, BulkHistogram

REQUESTS = Counter("tailrace_requests", "Requests that have ended.", ["model", "api", "status"])
ERRORS = Counter("tailrace_request_errors", "Requests that have failed.", ["model", "code"])
TOKENS = Counter(
    "tailrace_tokens",
    "Tokens of ended requests. `cached` are among `prompt`, and `reasoning` among `completion`.",
    ["model", "kind"],
)
TOOL_CALLS = Counter("tailrace_tool_calls", "Tool calls.", ["model"])
MALFORMED_CALLS = Counter(
    "tailrace_malformed_tool_calls", "Calls that were broken, cut off or had a slip.", ["model"]
)
MIGRATIONS = Counter(
    "tailrace_migrations",
    "Streams moved because their engine `died`, `left` or skipped tokens (`gap`).",
    ["reason"],
)
SNAPSHOTS = Counter("tailrace_pipeline_snapshots", "Snapshots written and committed.")
RECORDS = Counter("tailrace_pipeline_records", "Records read from the tokens topic.")
OPEN_STREAMS = Gauge("tailrace_pipeline_streams", "Open streams in this worker's lanes.")
LANES = Gauge("tailrace_pipeline_lanes", "Lanes that this worker has.")
INTER_TOKEN = BulkHistogram("tailrace_inter_token_seconds", "Time between two steps of a choice.")
_SPANS = {
    "queue_ms": BulkHistogram("tailrace_queue_seconds", "Time until a request has an engine's slot."),
    "ttft_ms": BulkHistogram("tailrace_first_token_seconds", "Time until the engine's first token."),
    "duration_ms": BulkHistogram("tailrace_request_seconds", "Time until a request ends."),
    "jailed_ms": BulkHistogram("tailrace_jail_seconds", "Time per request in which the jail held text."),
}
for _reason in ("died", "left", "gap"):
    MIGRATIONS.labels(_reason)


def observe(record: dict[str, Any]) -> None:
    if record["replayed"] or record.get("mirror_of"):
        return
    model = record["model"]
    REQUESTS.labels(model, record["api"], record["status"]).inc()
    if record["status"] == "failed":
        ERRORS.labels(model, record["error_code"]).inc()
    for kind in ("prompt", "completion", "cached", "reasoning"):
        TOKENS.labels(model, kind).inc(max(record[f"{kind}_tokens"], 0))
    TOOL_CALLS.labels(model).inc(record["tool_calls"])
    MALFORMED_CALLS.labels(model).inc(record["malformed_tool_calls"])
    # A snapshot of an earlier release holds records without this field.
    for rule, hits in record.get("guard_hits", {}).items():
        GUARD_HITS.labels(rule).inc(hits)
    if record["service_tier"] == "batch":
        return
    for field, histogram in _SPANS.items():
        if record[field] is not None:
            histogram.observe(model, record[field] / 1000)


def observe_gaps(gaps_by_model: Mapping[str, dict[float, int]]) -> None:
    """Move the core's counts of the gaps between tokens into the histogram."""
    for model, gaps in gaps_by_model.items():
        for gap_ms, times in gaps.items():
            INTER_TOKEN.observe(model, max(gap_ms, 0) / 1000, times)
        gaps.clear()
