"""Usage and costs, in the form of OpenAI's admin API."""

from collections.abc import Callable, Collection
from typing import Any

from tailrace_gateway.api import RENDERERS
from tailrace_gateway.api.admin.common import parse_query
from tailrace_gateway.api.common.operations import ApiRequest, Operation, Outcome
from tailrace_gateway.teams.totals import BUCKET_MS, Range, read_totals
from tailrace_runtime.clock import now_s
from tailrace_runtime.database.database import Database
from tailrace_schemas.api.usage import BucketPage, CostsQuery, UsageQuery

# These requests produce no text. All others count as completions.
_POOLING_APIS = ("embeddings", "rerank", "score", "classify", "moderations")
_DEFAULT_BUCKETS = {"1m": 60, "1h": 24, "1d": 7}
# The column behind each of OpenAI's names for a filter or a group.
_COLUMNS = {
    "project_id": "team",
    "user_id": "user",
    "api_key_id": "key_id",
    "model": "model",
    "line_item": "model",
    "batch": "is_batch",
    "service_tier": "is_batch",
}


class UsageApi:
    def __init__(self, database: Database) -> None:
        self._database = database

    def operations(self) -> list[Operation]:
        path = "/v1/organization"
        return [
            Operation(
                "GET", f"{path}/usage/completions", self.completions_usage, BucketPage, query=UsageQuery
            ),
            Operation("GET", f"{path}/usage/embeddings", self.embeddings_usage, BucketPage, query=UsageQuery),
            Operation("GET", f"{path}/costs", self.costs, BucketPage, query=CostsQuery),
        ]

    async def completions_usage(self, request: ApiRequest) -> Outcome:
        """Count the requests and tokens of every API that generates text."""
        apis = [name for name in RENDERERS if name not in _POOLING_APIS]
        return await self._buckets(parse_query(UsageQuery, request.query), apis, _completions)

    async def embeddings_usage(self, request: ApiRequest) -> Outcome:
        """Count the requests and tokens of embeddings, scores and classifications."""
        return await self._buckets(parse_query(UsageQuery, request.query), _POOLING_APIS, _embeddings)

    async def costs(self, request: ApiRequest) -> Outcome:
        """Add up what requests cost, at the prices of when they began."""
        return await self._buckets(parse_query(CostsQuery, request.query), (), _costs)

    async def _buckets(
        self,
        query: UsageQuery | CostsQuery,
        apis: Collection[str],
        show: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> dict[str, Any]:
        """Buckets begin at whole minutes, hours or days of UTC. The first and the last may be cut short."""
        width, since = BUCKET_MS[query.bucket_width] // 1000, max(query.start_time, query.page or 0)
        end = (now_s() // width + 1) * width if query.end_time is None else query.end_time
        first = since // width * width
        until = min(end, first + (query.limit or _DEFAULT_BUCKETS[query.bucket_width]) * width)
        filters: dict[str, Collection[Any]] = {
            _COLUMNS[name]: getattr(query, f"{name}s")
            for name in _COLUMNS
            if getattr(query, f"{name}s", None)
        }
        if apis:
            filters["api"] = apis
        if (is_batch := getattr(query, "batch", None)) is not None:
            filters["is_batch"] = [is_batch]
        columns = sorted({_COLUMNS[name] for name in query.group_by})
        totals = await self._database.read(
            read_totals, Range(since * 1000, until * 1000, filters), width * 1000, columns
        )
        buckets: dict[int, dict[str, Any]] = {
            start: {
                "object": "bucket",
                "start_time": max(start, since),
                "end_time": min(start + width, end),
                "results": [],
            }
            for start in (range(first, until, width) if since < until else ())
        }
        for total in totals:
            groups = {name: total[_COLUMNS[name]] for name in query.group_by}
            if "service_tier" in groups:
                groups["service_tier"] = "batch" if total["is_batch"] else "default"
            buckets[total["start_time"]]["results"].append(show(total) | groups)
        has_more = until < end
        return {
            "object": "page",
            "data": list(buckets.values()),
            "has_more": has_more,
            "next_page": str(until) if has_more else None,
        }


def _embeddings(total: dict[str, Any]) -> dict[str, Any]:
    return {
        "object": "organization.usage.embeddings.result",
        "num_model_requests": total["requests"],
        "input_tokens": total["prompt_tokens"],
        **dict.fromkeys(("project_id", "user_id", "api_key_id", "model")),
    }


def _completions(total: dict[str, Any]) -> dict[str, Any]:
    return _embeddings(total) | {
        "object": "organization.usage.completions.result",
        "input_cached_tokens": total["cached_tokens"],
        "output_tokens": total["completion_tokens"],
        "batch": None,
    }


def _costs(total: dict[str, Any]) -> dict[str, Any]:
    amount = {"value": total["cost"], "currency": "usd"}
    return {"object": "organization.costs.result", "amount": amount, "line_item": None, "project_id": None}
