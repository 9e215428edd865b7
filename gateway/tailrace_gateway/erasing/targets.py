"""What is to be erased."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tailrace_gateway.storage.batches import PREFIXES
from tailrace_gateway.storage.files import FILE_PREFIX
from tailrace_gateway.storage.objects import is_id
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.base import MAX_LABEL_LENGTH
from tailrace_schemas.records.ids import stream_address

# For up to this many names, searching a record's bytes is quicker than parsing it.
MAX_NEEDLES = 8


@dataclass(frozen=True)
class Targets:
    """Targets are either ids or owners. With both users and keys, only those users of those keys match."""

    streams: frozenset[str]
    files: frozenset[str]
    batches: frozenset[str]
    users: frozenset[str]
    keys: frozenset[str]

    @classmethod
    def of(cls, ids: list[str], users: list[str], keys: list[str]) -> "Targets":
        if not (ids or users or keys):
            raise UserError("Name what to erase, with --id, --user or --key.")
        if ids and (users or keys):
            raise UserError("Choose by --id, or by --user and --key, not by both.")
        for flag, names in (("--user", users), ("--key", keys)):
            if not all(map(str.strip, names)):
                raise UserError(f"{flag} is empty.")
        named = frozenset(map(str.strip, ids))
        streams = frozenset(filter(stream_address, named))
        files = frozenset(one for one in named if is_id(one, FILE_PREFIX))
        batches = frozenset(one for one in named for prefix in PREFIXES.values() if is_id(one, prefix))
        if unknown := named - streams - files - batches:
            raise UserError(f"{min(unknown)!r:.80} is not the id of an answer, a file or a batch.")
        return cls(streams, files, batches, frozenset(map(_as_recorded, users)), frozenset(keys))

    @property
    def is_by_owner(self) -> bool:
        return bool(self.users or self.keys)

    def owns(self, key_name: str | None, users: Iterable[str | None]) -> bool:
        """Return whether a request has a targeted owner. `users` are all the names that it gave its user."""
        is_user = not self.users.isdisjoint(users)
        return self.is_by_owner and (is_user or not self.users) and (key_name in self.keys or not self.keys)

    def needles(self) -> list[bytes]:
        """Return byte strings. A record that names a target holds one of them, whatever its JSON escapes."""
        names = self.users or self.keys or self.streams | self.batches
        if len(names) > MAX_NEEDLES:
            return [b""]
        return [max(re.findall(r"[\w.@-]*", name, re.ASCII), key=len).encode() for name in names]


def users_in(body: Any) -> set[str]:
    """Return the names that a request's body gives its user. The body need not be a valid request."""
    fields = body if isinstance(body, dict) else {}
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    named = (fields.get("user"), fields.get("safety_identifier"), metadata.get("user_id"))
    return {_as_recorded(str(user)) for user in named if isinstance(user, str | int)}


def _as_recorded(user: str) -> str:
    """Truncate a long name, as a gateway does before writing it."""
    return user[:MAX_LABEL_LENGTH]
