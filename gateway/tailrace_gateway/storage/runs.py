"""The rows of runs, which are stored responses of several steps.

One process holds a run at a time. One that was replaced may not know it yet, so taking a run raises its
epoch, and every write checks the epoch in the same transaction.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from tailrace_runtime.clock import now_ms
from tailrace_runtime.database.statements import insert_new, pages, upsert
from tailrace_runtime.database.tables import runs, steps, streams, usage
from tailrace_runtime.encoding.records import encode
from tailrace_schemas.records.clean import CANCELLED
from tailrace_schemas.records.tokens import Failure

# A run has this holder if it is to end before any process has taken it.
NOBODY = ""


class NewRun(NamedTuple):
    # A queued run has no holder.
    holder: str | None
    deadline_ms: float
    request: bytes | None


class RunState(NamedTuple):
    id: str
    epoch: int
    failure: bytes | None


class Step(NamedTuple):
    """`tables.py` describes these fields."""

    run_id: str
    number: int
    stream_id: str | None
    is_shown: bool
    events: bytes | None


class Ending(NamedTuple):
    run_id: str
    # These are all of the run's events.
    result: bytes
    failure: Failure | None


_HOLDERS = select(runs.c.holder).where(runs.c.holder.is_not(None)).distinct()
_STATES = select(runs.c.id, runs.c.epoch, runs.c.failure)


def insert_runs(connection: Connection, new: dict[str, NewRun]) -> None:
    rows = [
        {"id": run_id, "epoch": 0, "is_queued": run.holder is None, **run._asdict()}
        | {"deadline_ms": int(run.deadline_ms)}
        for run_id, run in new.items()
    ]
    insert_new(connection, runs, rows)


def holders(connection: Connection) -> list[str]:
    return list(connection.scalars(_HOLDERS))


def held_by(connection: Connection, holder: str) -> list[RunState]:
    return [RunState(*row) for row in connection.execute(_STATES.where(runs.c.holder == holder))]


def left_by(connection: Connection, dead: list[str], are_queued: bool, most: int) -> list[RunState]:
    """Return runs of dead holders. Only dispatchers go on with queued runs, but anyone may end them."""
    is_ending = runs.c.failure.is_not(None) | (runs.c.deadline_ms < int(now_ms()))
    query = _STATES.where(runs.c.holder.in_(dead), (runs.c.is_queued == are_queued) | is_ending)
    return [RunState(*row) for row in connection.execute(query.limit(most))]


def exists(connection: Connection, run_id: str) -> bool:
    return connection.scalar(select(runs.c.id).where(runs.c.id == run_id)) is not None


def take_run(connection: Connection, run_id: str, epoch: int, holder: str) -> Any:
    """Take a run that has this epoch, and return its row. Return None if another process has been faster."""
    is_run = runs.c.id == run_id
    connection.execute(
        update(runs).where(is_run, runs.c.epoch == epoch).values(holder=holder, epoch=epoch + 1)
    )
    is_taken = (runs.c.holder == holder) & (runs.c.epoch == epoch + 1)
    return connection.execute(select(runs.c.failure, runs.c.request).where(is_run, is_taken)).first()


def ask_to_end(connection: Connection, run_id: str, failure: Failure) -> None:
    ending = {"failure": encode(failure), "holder": func.coalesce(runs.c.holder, NOBODY)}
    connection.execute(update(runs).where(runs.c.id == run_id, runs.c.failure.is_(None)).values(ending))


def read_steps(connection: Connection, run_id: str, first: int = 0) -> list[Step]:
    query = select(steps).where(steps.c.run_id == run_id, steps.c.number >= first).order_by(steps.c.number)
    return [Step(*row) for row in connection.execute(query)]


def write_changes(connection: Connection, changes: list[tuple[int, Step | Ending]]) -> dict[str, RunState]:
    """Apply those changes whose epochs still hold, and return the states that the runs had."""
    states: dict[str, RunState] = {}
    for page in pages(sorted({change.run_id for _, change in changes})):
        locking = _STATES.where(runs.c.id.in_(page)).order_by(runs.c.id).with_for_update()
        states |= {row.id: RunState(*row) for row in connection.execute(locking)}
    epochs = {state.id: state.epoch for state in states.values()}
    valid = [change for epoch, change in changes if epochs.get(change.run_id) == epoch]
    _write_steps(connection, [change for change in valid if isinstance(change, Step)])
    for change in valid:
        if isinstance(change, Ending):
            _end(connection, change)
    return states


def remove_runs(connection: Connection, ids: Collection[str]) -> list[str]:
    """Remove runs with their requests and steps. Return the ids of their turns that may still be running."""
    if not connection.execute(delete(runs).where(runs.c.id.in_(ids))).rowcount:
        return []
    # Only a run that has never begun has a row of its own there.
    connection.execute(update(usage).where(usage.c.id.in_(ids)).values(status="cancelled", code=CANCELLED))
    removal = delete(steps).where(steps.c.run_id.in_(ids))
    removed = connection.execute(removal.returning(steps.c.stream_id, steps.c.events.is_(None)))
    return [stream_id for stream_id, is_open in removed if is_open]


def _write_steps(connection: Connection, written: list[Step]) -> None:
    insert_new(connection, steps, [step._asdict() for step in written if step.events is None])
    if not (saved := [step for step in written if step.events is not None]):
        return
    connection.execute(upsert(connection, steps, ["events"]), [step._asdict() for step in saved])
    # A step has all that is needed of its stream.
    for page in pages(step.stream_id for step in saved if step.stream_id):
        connection.execute(delete(streams).where(streams.c.id.in_(page)))
    # From now on, an operator sees the turns in place of the waiting response.
    for page in pages(step.run_id for step in saved if step.number == 0):
        connection.execute(update(streams).where(streams.c.id.in_(page)).values(has_begun=True))
        connection.execute(delete(usage).where(usage.c.id.in_(page)))


def _end(connection: Connection, ending: Ending) -> None:
    run_id, result, failure = ending
    connection.execute(delete(streams).where(streams.c.id.in_(remove_runs(connection, [run_id]))))
    is_unfinished = (streams.c.id == run_id) & streams.c.ended_ms.is_(None)
    connection.execute(update(streams).where(is_unfinished).values(result=result, ended_ms=int(now_ms())))
    if failure and failure.code != CANCELLED:
        connection.execute(
            update(usage).where(usage.c.id == run_id).values(status="failed", code=failure.code)
        )
