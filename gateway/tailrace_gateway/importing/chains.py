"""Links imported responses into chains. Earlier releases stored all earlier turns again with each turn."""

from sqlalchemy import Connection, select, tuple_, update

from tailrace_gateway.api.responses.history import join_turns, output_items
from tailrace_gateway.api.responses.items import is_lasting
from tailrace_gateway.storage.stored_stream import decode_stream
from tailrace_gateway.storage.stream_store import CONTENT
from tailrace_gateway.storage.turns import TurnItems, continue_turn, read_chain, read_items
from tailrace_runtime.database.digests import as_column
from tailrace_runtime.database.tables import streams, turns
from tailrace_runtime.encoding.json_values import dumps, loads

TURNS_AT_ONCE = 50


def link_turns(connection: Connection, after: tuple[int, str]) -> tuple[int, str] | None:
    """Link the next few turns, the oldest first. Return the position from which to go on, if any."""
    position = (streams.c.created_ms, streams.c.id)
    query = select(*position, streams.c.start, streams.c.users).join(turns, turns.c.id == streams.c.id)
    query = query.where(tuple_(*position) > after, turns.c.previous_id.is_(None))
    rows = connection.execute(query.order_by(*position).limit(TURNS_AT_ONCE)).all()
    for row in rows:
        if previous_id := loads(row.start)["head"]["view"].get("echo", {}).get("previous_response_id"):
            _link(connection, row.id, set(row.users.split()), previous_id)
    return (rows[-1].created_ms, rows[-1].id) if rows else None


def _link(connection: Connection, turn_id: str, users: set[str], previous_id: str) -> None:
    if not (row := connection.execute(CONTENT.where(streams.c.id == previous_id)).first()):
        return
    previous = decode_stream(*row)
    all_users = as_column(users | previous.users)
    connection.execute(update(streams).where(streams.c.id == turn_id).values(users=all_users))
    chain = read_chain(connection, previous_id)
    output = output_items(previous.start.head, previous.events or ())
    *older, latest = read_items(connection, [link.id for link in chain]) or [
        TurnItems(previous_id, None, None)
    ]
    earlier = join_turns(chain, [*older, latest._replace(output=None)]).items + output
    (turn,) = read_items(connection, [turn_id])
    items = loads(turn.input or b"[]")
    # A turn that was truncated keeps its own copy.
    if [item["id"] for item in items[: len(earlier)]] == [item["id"] for item in earlier]:
        continue_turn(connection, previous_id, dumps(output))
        own = items[len(earlier) :]
        linked = update(turns).where(turns.c.id == turn_id).values(previous_id=previous_id, input=dumps(own))
        connection.execute(linked.values(has_lasting_items=any(map(is_lasting, own))))
