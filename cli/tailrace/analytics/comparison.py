"""Sets two models side by side, on the pairs of a request and its mirror in the table `requests`."""

import sqlite3
from collections.abc import Iterator

from tailrace.analytics.summary import nearest_ranks
from tailrace.analytics.tables import cell
from tailrace_gateway.types import Target

_SIDES = ("first", "second")
# A mirror may wait for a slot, which says nothing about its model.
_MEASURES = {
    "completion tokens": "completion_tokens",
    "first token, ms": "max(ttft_ms - queue_ms, 0)",
    "each later token, ms": "itl_mean_ms",
    "whole answer, ms": "max(duration_ms - queue_ms, 0)",
}
_PERCENTILES = (50, 90)
_PAIR = """
INSERT OR IGNORE INTO pairs
SELECT copy.request_id, {first}.request_id, {second}.request_id,
    original.status = 'completed' AND copy.status = 'completed'
FROM requests copy JOIN requests original ON original.request_id = copy.mirror_of
WHERE original.status != 'cancelled' AND copy.status != 'cancelled'
AND {first}.model = ?1 AND (?2 ISNULL OR {first}.model_version = ?2)
AND {second}.model = ?3 AND (?4 ISNULL OR {second}.model_version = ?4)
"""


class Comparison:
    def __init__(self, db: sqlite3.Connection, first: Target, second: Target) -> None:
        """Find the pairs, whichever model had the mirror. A cancelled request has nothing to compare."""
        self._db = db
        db.execute("CREATE TABLE pairs (id UNIQUE, first, second, is_complete)")
        for roles in (("original", "copy"), ("copy", "original")):
            db.execute(_PAIR.format(**dict(zip(_SIDES, roles, strict=True))), (*first, *second))
        for side in _SIDES:
            db.execute(
                f"CREATE VIEW {side} AS SELECT * FROM pairs JOIN requests ON request_id = pairs.{side}"
            )
        self.pairs: int = db.execute("SELECT count(*) FROM pairs").fetchone()[0]

    def rows(self) -> Iterator[list[str]]:
        """Yield a heading and each model's figure. After the errors, only pairs that both completed count."""
        yield ["failed", *self._totals("status = 'failed'")]
        for code in self._values("error_code"):
            yield [f"  {code}", *self._totals("error_code = ?", code)]
        yield ["completed by both", *self._totals("is_complete")]
        for reason in self._values("CASE WHEN is_complete THEN finish_reason END"):
            yield [f"  {reason}", *self._totals("is_complete AND finish_reason = ?", reason)]
        yield ["tool calls", *self._totals("is_complete * tool_calls")]
        yield ["broken calls", *self._totals("is_complete * malformed_tool_calls")]
        for name, value in _MEASURES.items():
            yield [f"{name}, p50/p90", *(self._percentiles(side, value) for side in _SIDES)]

    def equal_calls(self) -> tuple[int, int]:
        """Return how many pairs made equal tool calls, and in how many either model made a call."""
        query = """
            SELECT total(one.calls_digest = other.calls_digest), count(*)
            FROM first one JOIN second other USING (id)
            WHERE one.is_complete AND one.tool_calls + other.tool_calls
        """
        equal, calling = self._db.execute(query).fetchone()
        return int(equal), calling

    def _totals(self, value: str, *parameters: str) -> list[str]:
        totals = (self._db.execute(f"SELECT total({value}) FROM {side}", parameters) for side in _SIDES)
        return [f"{total.fetchone()[0]:,.0f}" for total in totals]

    def _values(self, value: str) -> list[str]:
        query = " UNION ".join(f"SELECT {value} FROM {side}" for side in _SIDES)
        return sorted(found for (found,) in self._db.execute(query) if found)

    def _percentiles(self, side: str, value: str) -> str:
        """Return the percentiles by nearest rank."""
        source = f"FROM {side} WHERE is_complete AND {value} NOTNULL"
        (size,) = self._db.execute(f"SELECT count(*) {source}").fetchone()
        query = f"SELECT {value} {source} ORDER BY 1 LIMIT 1 OFFSET ?"
        ranks = nearest_ranks(size, _PERCENTILES) if size else []
        return "/".join(cell(self._db.execute(query, [rank - 1]).fetchone()[0]) for rank in ranks) or "-"
