"""The items of stored responses. Each turn holds only its own, and names the turn before it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, LargeBinary, bindparam, delete, exists, func, literal, select, update

from tailrace_gateway.types import ItemPlace, NewTurn
from tailrace_runtime.database.queries import rows_among
from tailrace_runtime.database.statements import insert_new
from tailrace_runtime.database.tables import conversations, streams, turns
from tailrace_runtime.encoding.json_values import dumps, loads


class TurnLink(NamedTuple):
    """What is known of a turn before its items are read."""

    id: str
    # If the conversation was truncated at this turn, it begins with this item of that turn.
    first_turn: str | None
    first_item: int | None
    has_lasting_items: bool
    size: int


class TurnItems(NamedTuple):
    id: str
    input: bytes | None
    output: bytes | None


_SIZE = func.coalesce(func.length(turns.c.input), 0) + func.coalesce(func.length(turns.c.output), 0)
_LINK = (turns.c.id, turns.c.first_turn, turns.c.first_item, turns.c.has_lasting_items, _SIZE.label("size"))
_latest = select(*_LINK, turns.c.previous_id, literal(0).label("age")).where(turns.c.id == bindparam("id"))
_chain = _latest.cte("chain", recursive=True)
_chain = _chain.union_all(
    select(*_LINK, turns.c.previous_id, _chain.c.age + 1).where(turns.c.id == _chain.c.previous_id)
)
_READ_CHAIN = select(*(_chain.c[name] for name in TurnLink._fields)).order_by(_chain.c.age.desc())
_SET_OUTPUT = (
    update(turns)
    .where(turns.c.id == bindparam("turn_id"), turns.c.input.is_not(None))
    .values(output=func.coalesce(turns.c.output, bindparam("items", type_=LargeBinary)))
)


def read_chain(connection: Connection, turn_id: str) -> list[TurnLink]:
    """Return a turn and all before it, the oldest first."""
    return [TurnLink(*row) for row in connection.execute(_READ_CHAIN, {"id": turn_id})]


def read_items(connection: Connection, ids: list[str]) -> list[TurnItems]:
    """Return the turns' items, in the order of `ids`."""
    query = select(turns.c.id, turns.c.input, turns.c.output)
    found = {row.id: row for row in rows_among(connection, query, turns.c.id, ids)}
    return [TurnItems(*found[turn_id]) for turn_id in ids if turn_id in found]


def continue_turn(connection: Connection, turn_id: str, output: bytes) -> bool:
    """Keep a turn's output, which may now outlive its stream. Return False if the turn has been deleted."""
    return bool(connection.execute(_SET_OUTPUT, {"turn_id": turn_id, "items": output}).rowcount)


def insert_turns(connection: Connection, new: dict[str, NewTurn]) -> None:
    rows = [
        {
            "id": turn_id,
            "previous_id": turn.previous_id,
            "first_turn": turn.first and (turn.first.turn_id or turn_id),
            "first_item": turn.first and turn.first.number,
            "has_lasting_items": turn.has_lasting_items,
            "input": turn.input,
        }
        for turn_id, turn in new.items()
    ]
    insert_new(connection, turns, rows)


def empty_turns(connection: Connection, ids: Collection[str]) -> None:
    """Remove the turns' items. Their rows may have to stay, to link later turns to earlier ones."""
    connection.execute(update(turns).where(turns.c.id.in_(ids)).values(input=None, output=None))


def remove_item(connection: Connection, place: ItemPlace) -> None:
    """Put null in an item's place, since the ids of the others depend on their positions."""
    is_its, number = turns.c.id == place.turn_id, place.number
    row = connection.execute(select(turns.c.input, turns.c.output).where(is_its).with_for_update()).one()
    for column, encoded in row._asdict().items():
        items = loads(encoded or b"[]")
        if 0 <= number < len(items):
            items[number] = None
            connection.execute(update(turns).where(is_its).values({column: dumps(items)}))
        number -= len(items)


def prune_turns(connection: Connection, ids: Collection[str]) -> None:
    """Delete those turns that no stream, later turn or conversation needs, and so on up their chains."""
    later = turns.alias()
    is_continued = exists().where(later.c.previous_id == turns.c.id)
    is_last = exists().where(conversations.c.last_turn == turns.c.id)
    is_unused = ~exists().where(streams.c.id == turns.c.id) & ~is_continued & ~is_last
    # The lock waits for any turn that is being added to one of them, so that the next statement sees it.
    while ids := list(connection.scalars(select(turns.c.id).where(turns.c.id.in_(ids)).with_for_update())):
        unused = delete(turns).where(turns.c.id.in_(ids), is_unused).returning(turns.c.previous_id)
        ids = set(filter(None, connection.scalars(unused)))
