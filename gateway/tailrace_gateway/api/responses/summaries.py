"""`compaction` items, which carry a summary that only the team that asked for it can use."""

import contextlib
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pybase64 import urlsafe_b64decode, urlsafe_b64encode
from sqlalchemy import Connection, select

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.responses.items import ABSENT, OWN_COMPACTION, Item, is_lasting, message_item
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import offload
from tailrace_gateway.prompting.turns import text_of
from tailrace_gateway.retries import retry_forever
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.statements import insert_new
from tailrace_runtime.database.tables import compaction_key
from tailrace_runtime.encoding.json_values import dumps, loads

NONCE_BYTES = 12
# The user's last message is kept word for word beside the summary, if it is no longer than this.
MAX_QUOTED_CHARACTERS = 2000
_INSTRUCTING = ("system", "developer")


class Summaries:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._cipher: AESGCM | None = None

    async def preload_key(self) -> None:
        """Read the key early, so that requests which store nothing go on while the database is down."""
        if secret := await retry_forever(self._database.read, _read_secret):
            self._cipher = AESGCM(bytes.fromhex(secret))

    async def _load_key(self) -> AESGCM:
        """Read the key again, since a restore may have changed it. Keep it if the database is down."""
        try:
            secret = await self._database.read(_read_secret) or await self._database.write(_make_secret)
            self._cipher = AESGCM(bytes.fromhex(secret))
        except ApiError:
            if not self._cipher:
                raise
        return self._cipher

    async def item_for(self, summary: str, items: list[Item], team: str | None, *, keeps_users: bool) -> Item:
        """Return the item that replaces these. With `keeps_users`, users' messages before it still count."""
        items = await self.expand(items, team)
        by_user = [item for item in items if item.get("role") == "user" and "is_summary" not in item]
        text = f"This is a summary of the conversation so far:\n\n{summary}"
        last = text_of([part for part in by_user[-1]["content"] if "text" in part]) if by_user else ""
        if 0 < len(last) <= MAX_QUOTED_CHARACTERS and not keeps_users:
            text += f"\n\nThe user's last message was:\n\n{last}"
        rules = [text_of(item["content"]) for item in items if item.get("role") in _INSTRUCTING]
        rules += [rule for item in items for rule in item.get("rules", ())]
        plain = dumps({"text": text, "rules": rules, "keeps_users": keeps_users})
        nonce = secrets.token_bytes(NONCE_BYTES)
        sealed = (await self._load_key()).encrypt(nonce, plain, owner_digest(team).encode())
        return {
            "type": "compaction",
            "encrypted_content": OWN_COMPACTION + urlsafe_b64encode(nonce + sealed).decode(),
        }

    async def expand(self, items: list[Item], team: str | None) -> list[Item]:
        """Put the latest summary in place of its item, and blank the items that it replaces."""
        position = max(
            (index for index, item in enumerate(items) if item["type"] == "compaction"), default=-1
        )
        if position < 0:
            return items
        summary = await self._decrypt(items[position]["encrypted_content"], team)
        earlier = [
            item if is_lasting(item) or (summary["keeps_users"] and item.get("role") == "user") else ABSENT
            for item in items[:position]
        ]
        message = message_item("user", [summary["text"]]) | {"is_summary": True}
        # A client may drop all that came before the item, and the system's messages must still apply.
        if not any(item.get("role") in _INSTRUCTING for item in items):
            message["rules"] = summary["rules"]
        return [*earlier, message, *items[position + 1 :]]

    async def _decrypt(self, content: str, team: str | None) -> Item:
        def decrypt(cipher: AESGCM) -> Item:
            sealed = urlsafe_b64decode(content.removeprefix(OWN_COMPACTION))
            plain = cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], owner_digest(team).encode())
            return dict(loads(plain))

        if self._cipher:
            with contextlib.suppress(InvalidTag, ValueError):
                return await offload(len(content), decrypt, self._cipher)
        try:
            return await offload(len(content), decrypt, await self._load_key())
        except (InvalidTag, ValueError):
            message = "The `compaction` item is damaged, or was made for another team or on another cluster."
            raise invalid("input", message, "invalid_encrypted_content") from None


def _read_secret(connection: Connection) -> str | None:
    secret: str | None = connection.scalar(select(compaction_key.c.secret))
    return secret


def _make_secret(connection: Connection) -> str:
    insert_new(connection, compaction_key, [{"id": 0, "secret": secrets.token_hex(32)}])
    return str(_read_secret(connection))
