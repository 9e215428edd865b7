"""What is to be erased."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Table, false, or_, true

from tailrace_gateway.storage.batches import PREFIXES
from tailrace_gateway.storage.conversations import CONVERSATION_PREFIX
from tailrace_gateway.storage.files import FILE_PREFIX
from tailrace_gateway.storage.ids import id_time_ms, is_id
from tailrace_runtime.database.digests import owner_digest, user_digests
from tailrace_runtime.errors import UserError
from tailrace_schemas.records.ids import stream_address

# SQLite limits the depth of a condition.
MAX_USERS = 500


@dataclass(frozen=True)
class Targets:
    """With both users and owners, only those users of those API keys match. Both are digests."""

    streams: frozenset[str]
    files: frozenset[str]
    batches: frozenset[str]
    users: frozenset[str]
    owners: frozenset[str]
    # Users and owners match only what was made before this time.
    before_ms: float = math.inf

    @classmethod
    def named(cls, ids: list[str], users: list[str], keys: list[str]) -> "Targets":
        if not (ids or users or keys):
            raise UserError("Name what to erase, with --id, --user, --key or --apply.")
        if ids and (users or keys):
            raise UserError("Choose by --id, or by --user and --key, not by both.")
        for flag, names in (("--user", users), ("--key", keys)):
            if not all(map(str.strip, names)):
                raise UserError(f"{flag} is empty.")
        # A conversation's id counts as a user of itself, and of every response that has read it.
        conversations = {one for one in map(str.strip, ids) if is_id(one, CONVERSATION_PREFIX)}
        others = set(map(str.strip, ids)) - conversations
        return cls.of(others, user_digests([*users, *conversations]), map(owner_digest, keys))

    @classmethod
    def of(
        cls, ids: Iterable[str], users: Iterable[str], owners: Iterable[str], before_ms: float = math.inf
    ) -> "Targets":
        named, users = frozenset(ids), frozenset(users)
        if len(users) > MAX_USERS:
            raise UserError(f"One run can erase {MAX_USERS} users.")
        streams = frozenset(filter(stream_address, named))
        files = frozenset(one for one in named if is_id(one, FILE_PREFIX))
        batches = frozenset(one for one in named for prefix in PREFIXES.values() if is_id(one, prefix))
        if unknown := named - streams - files - batches:
            raise UserError(
                f"{min(unknown)!r:.80} is not the id of an answer, a conversation, a file or a batch."
            )
        return cls(streams, files, batches, users, frozenset(owners), before_ms)

    @property
    def is_by_owner(self) -> bool:
        return bool(self.users or self.owners)

    def is_old_enough(self, item_id: str) -> bool:
        address = stream_address(item_id)
        return (address.created_ms if address else id_time_ms(item_id)) <= self.before_ms

    def owns(self, key_name: str | None, users: set[str]) -> bool:
        """Return whether a request has a targeted owner. `users` are the digests of all its user's names."""
        is_user = not (self.users and self.users.isdisjoint(users))
        return self.is_by_owner and is_user and (not self.owners or owner_digest(key_name) in self.owners)

    def has_owner(self, table: Table) -> ColumnElement[bool]:
        """Return the condition for the rows of the targeted API keys, which is all rows if there are none."""
        return table.c.owner.in_(self.owners) if self.owners else true()

    def has_user(self, table: Table) -> ColumnElement[bool]:
        return or_(false(), *(table.c.users.contains(user, autoescape=True) for user in sorted(self.users)))
