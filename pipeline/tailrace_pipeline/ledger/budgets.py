"""Grants budget to a worker's streams. Each grant is written to the lane, and takes effect when read back.

An open stream's row in `usage` says how much it holds, and its metrics record later replaces that with what
it has spent. A worker grants a small *slice* of a budget at once, and writes the rows afterwards. What the
slice cannot pay for is granted or refused in a transaction that locks the budget.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection

from tailrace_pipeline.core.budgeted import BudgetedStream
from tailrace_pipeline.core.lane import LaneState
from tailrace_pipeline.core.stream import Stream
from tailrace_pipeline.ledger.grants import Demand, decide
from tailrace_pipeline.ledger.open_rows import open_row
from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.budgets import CEILING, NOTHING, Amount, Budget, lock_budgets, read_budgets
from tailrace_runtime.database.connection import DatabaseFailed
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.usage_rows import UsageRow, as_text, write_rows
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.kafka.writer import Writer
from tailrace_schemas.records.tokens import BUDGET_UNAVAILABLE, NOTHING_GRANTED, Granted

# All workers' slices together are this part of a budget.
SLICE = 0.02
MAX_TOKENS_AHEAD = 1024
# A slice is also used up when this many rows wait for the database.
MAX_UNWRITTEN_ROWS = 20_000
SYNC_INTERVAL_S, SHORTEST_PAUSE_S = 1, 0.01
# A grant that has not come back by then is made again, since Kafka may have lost it.
REPEAT_S = 5
# A running stream waits this long for the database.
OUTAGE_GRACE_S = 5
_HELD = ("held_tokens", "held_cost")


@dataclass
class _Account:
    """What this worker knows of a team's budget."""

    # Its `spent` includes what all open streams held at the last transaction.
    budget: Budget
    # This worker has granted this much that the database lacks, and this much ahead of need.
    unwritten: Amount = NOTHING
    ahead: Amount = NOTHING
    streams: int = 0


@dataclass
class _Grantee:
    stream: BudgetedStream
    lane: int
    team: str
    # The highest grant that this worker has sent, and the earliest time for another decision.
    sent: int = NOTHING_GRANTED
    next_at: float = 0
    # This much is in the stream's row.
    written: Amount = NOTHING
    # Its demand waits for the next transaction.
    is_deferred: bool = False

    @property
    def granted(self) -> int:
        return max(self.sent, self.stream.granted)

    @property
    def per_token(self) -> Amount:
        return Amount.of(self.stream.opened.price, completion_tokens=1)

    def held(self) -> Amount:
        stream, counts = self.stream, self.stream.usage()
        if not stream.over:
            counts["completion_tokens"] = self.granted
        has_nothing = stream.accepted_t is None if stream.over else self.granted == NOTHING_GRANTED
        return NOTHING if has_nothing else Amount.of(stream.opened.price, **counts)


class _Unwritten(NamedTuple):
    row: UsageRow
    # By how much the row exceeds the one in the database.
    increase: Amount


class Budgets:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        open_streams: Callable[[], Iterable[Stream]],
        share: Callable[[], float],
    ) -> None:
        """`share` returns this worker's fraction of all lanes."""
        self._database, self._writer, self._open_streams, self._share = database, writer, open_streams, share
        self._accounts: dict[str, _Account] = {}
        self._grantees: dict[str, _Grantee] = {}
        self._unwritten: dict[str, _Unwritten] = {}
        self._is_due = asyncio.Event()

    def update(self, lane: int, state: LaneState) -> None:
        """Serve the streams of a lane that want a grant."""
        for stream_id in list(state.out.wanting):
            stream = state.streams.get(stream_id)
            if not (stream and stream.parked):
                del state.out.wanting[stream_id]
            # A replay brings its grants with it.
            if isinstance(stream, BudgetedStream) and not stream.opened.replayed:
                self._serve(self._grantee(stream, lane))

    async def run(self) -> None:
        while True:
            self._is_due.clear()
            with contextlib.suppress(DatabaseFailed):
                await self._sync()
            await asyncio.sleep(SYNC_INTERVAL_S / 4 if self._database.problem else SHORTEST_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), SYNC_INTERVAL_S)

    def _grantee(self, stream: BudgetedStream, lane: int) -> _Grantee:
        grantee = self._grantees.get(stream.id)
        if grantee is None or grantee.stream is not stream:
            grantee = self._grantees[stream.id] = _Grantee(
                stream, lane, as_text(stream.opened.key_name or "")
            )
            if account := self._accounts.get(grantee.team):
                account.streams += 1
        return grantee

    def _serve(self, grantee: _Grantee) -> None:
        stream = grantee.stream
        is_answered = stream.granted >= grantee.sent > NOTHING_GRANTED
        if (time.monotonic() < grantee.next_at and not is_answered) or not (stream.parked or stream.taken):
            return
        if (not grantee.is_deferred and self._grant_from_slice(grantee)) or not stream.parked:
            return
        if stream.opened.queued and self._has_no_room_to_begin(grantee):
            grantee.next_at = time.monotonic() + SYNC_INTERVAL_S
            return
        grace_s = 0 if grantee.granted == NOTHING_GRANTED else OUTAGE_GRACE_S
        # A stored stream cannot end without the database, so its client would learn of a refusal no sooner.
        if self._database.down_s > grace_s and not (stream.opened.queued or stream.opened.keep):
            refusal = Granted(t=now_ms(), id=stream.id, tokens=grantee.granted, is_last=True)
            self._send(grantee, refusal.model_copy(update={"error": BUDGET_UNAVAILABLE}))
        elif not grantee.is_deferred:
            grantee.is_deferred = True
            self._is_due.set()

    def _has_no_room_to_begin(self, grantee: _Grantee) -> bool:
        account = self._accounts.get(grantee.team)
        return account is not None and self._demand(grantee).offer(account.budget) == NOTHING_GRANTED

    def _grant_from_slice(self, grantee: _Grantee) -> bool:
        account = self._accounts.get(grantee.team)
        if account is None or len(self._unwritten) > MAX_UNWRITTEN_ROWS:
            return False
        budget = account.budget._replace(spent=account.budget.spent + account.unwritten)
        demand, whole_slice = self._demand(grantee), budget.limit * (SLICE * self._share())
        tokens = min(demand.offer(budget), demand.affordable(whole_slice - account.unwritten))
        # A stream that is not waiting gets more only once it has used half of what it had ahead.
        is_worthwhile = grantee.stream.parked or tokens - demand.granted > demand.granted - demand.needed
        if tokens < demand.needed or not is_worthwhile:
            return False
        account.unwritten += demand.price_of(tokens)
        account.ahead += demand.per_token * (tokens - max(demand.needed, demand.granted))
        if account.unwritten.reaches(whole_slice * 0.5):
            self._is_due.set()
        self._send(grantee, Granted(t=now_ms(), id=grantee.stream.id, tokens=tokens))
        return True

    def _demand(self, grantee: _Grantee) -> Demand:
        """Ask for tokens ahead of need, as far as the room above the budget pays for all streams' too."""
        stream, per_token, ahead = grantee.stream, grantee.per_token, 0.0
        if account := self._accounts.get(grantee.team):
            room = account.budget.limit * ((CEILING - 1) * self._share())
            ahead = min(
                room.buys(per_token) / max(account.streams, 1), (room - account.ahead).buys(per_token)
            )
        needed, counts = max(stream.taken + stream.parked_tokens, 1), stream.usage()
        return Demand(
            stream_id=stream.id,
            team=grantee.team,
            granted=grantee.granted,
            needed=needed,
            wanted=max(needed + int(min(max(ahead, 0), MAX_TOKENS_AHEAD)), grantee.granted),
            prompt=Amount.of(stream.opened.price, **counts | {"completion_tokens": 0}),
            per_token=per_token,
            may_wait=stream.opened.queued,
        )

    def _send(self, grantee: _Grantee, grant: Granted) -> None:
        grantee.sent, grantee.next_at = max(grantee.sent, grant.tokens), time.monotonic() + REPEAT_S
        self._writer.add_to_frame(Topic.TOKENS, grantee.lane, encode([grant.model_dump()]))

    async def _sync(self) -> None:
        """Write what the streams hold, decide the deferred demands, and read the budgets."""
        self._collect()
        deferred = {name: one for name, one in self._grantees.items() if one.is_deferred}
        demands = [self._demand(grantee) for grantee in deferred.values()]
        rows = {name: unwritten.row for name, unwritten in self._unwritten.items()}
        before = {team: account.unwritten for team, account in self._accounts.items()}
        transact = self._database.write if rows else self._database.read
        budgets, decisions = await transact(_write_and_decide, rows, demands)
        self._unwritten.clear()
        for team in self._accounts.keys() - budgets.keys():
            del self._accounts[team]
        for team, budget in budgets.items():
            account = self._accounts.setdefault(team, _Account(budget))
            account.budget, account.unwritten = budget, account.unwritten - before.get(team, NOTHING)
        for name, row in rows.items():
            if grantee := self._grantees.get(name):
                grantee.written = Amount(row["held_tokens"], row["held_cost"])
        for grantee in deferred.values():
            grantee.is_deferred, grantee.next_at = False, time.monotonic() + SYNC_INTERVAL_S
        for demand, grant in decisions:
            deferred[demand.stream_id].written += demand.price_of(grant.tokens)
            self._send(deferred[demand.stream_id], grant)

    def _collect(self) -> None:
        """Note the rows that have changed, forget the streams that have gone, and count each account anew."""
        still_open = {id(stream) for stream in self._open_streams()} if self._grantees else set()
        accounts: defaultdict[str, _Account] = defaultdict(lambda: _Account(Budget()))
        for name, grantee in list(self._grantees.items()):
            stream, held, is_open = grantee.stream, grantee.held(), id(grantee.stream) in still_open
            if stream.over and stream.accepted_t is None:
                # It has spent nothing, and its row is about to be removed or closed.
                self._unwritten.pop(name, None)
            elif held != grantee.written or grantee.is_deferred or name in self._unwritten:
                row = open_row(stream) | {"held_tokens": int(held.tokens), "held_cost": held.cost}
                self._unwritten[name] = _Unwritten(row, held - grantee.written)
            if not is_open:
                del self._grantees[name]
                continue
            accounts[grantee.team].streams += 1
            accounts[grantee.team].ahead += grantee.per_token * max(grantee.granted - stream.taken, 0)
        for row, increase in self._unwritten.values():
            accounts[row["team"]].unwritten += increase
        for team, account in self._accounts.items():
            accounts[team].budget, self._accounts[team] = account.budget, accounts[team]


def _write_and_decide(
    connection: Connection, rows: dict[str, UsageRow], demands: list[Demand]
) -> tuple[dict[str, Budget], list[tuple[Demand, Granted]]]:
    """`rows` has the row of each demand too, so that the second write takes no new lock."""
    if demands:
        lock_budgets(connection, {demand.team for demand in demands})
    write_rows(connection, rows.values(), _HELD)
    budgets = read_budgets(connection, with_open_streams=True)
    decisions, raised = decide(demands, budgets, now_ms()), []
    for demand, grant in decisions:
        row, more = rows[demand.stream_id], demand.price_of(grant.tokens)
        held = {
            "held_tokens": row["held_tokens"] + int(more.tokens),
            "held_cost": row["held_cost"] + more.cost,
        }
        raised.append(row | held)
    write_rows(connection, raised, _HELD)
    return budgets, decisions
