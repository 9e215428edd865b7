"""The teams and their API keys, from the keys file and the database. No secret leaves this module."""

import hashlib
import hmac
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from tailrace_gateway.limits.allowance import Allowance, Pools
from tailrace_gateway.limits.keys_file import KeyEntry, from_flag, key_hash, possible_secrets, read_keys_file
from tailrace_gateway.limits.worker_group import ALONE, WorkerGroup
from tailrace_runtime.clock import now_ms
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.api.teams import TeamSettings

log = logging.getLogger("tailrace.gateway")


class Key(NamedTuple):
    team: str
    # Only a key in the database has an id.
    id: str | None = None
    expires_at: float = math.inf

    @property
    def has_expired(self) -> bool:
        return now_ms() >= self.expires_at * 1000


class Keyring:
    """Keys are looked up by their hashes, so that the time of a lookup reveals nothing about a key."""

    def __init__(self, settings: StreamSettings, worker_group: WorkerGroup = ALONE) -> None:
        self._settings, self._path = settings, settings.api_keys_file
        self._from_flags = [from_flag(key.get_secret_value()) for key in settings.api_key]
        self._admin_hash = settings.admin_key and key_hash(settings.admin_key.get_secret_value().strip())
        if self._admin_hash == key_hash(""):
            raise UserError("--admin-key is empty.")
        self.pools = Pools(settings, worker_group)
        # This includes removed teams, whose streams may still be running.
        self.allowances: dict[str | None, Allowance] = {}
        # The teams and the keys of the file and the flags, as in force and as last read without an error.
        self.file_teams: dict[str, KeyEntry] = {}
        self._file_keys: dict[bytes, Key] = {}
        self._last_good = self.file_teams, self._file_keys
        # The database's teams, with None for an archived one, and their keys.
        self._stored_teams: Mapping[str, TeamSettings | None] = {}
        self._stored_keys: Mapping[bytes, Key] = {}
        # This stays True, so that an emptied database does not open the cluster to all.
        self.has_stored_teams = False
        self.has_issuer = settings.oidc_issuer is not None
        # The teams that exist, and those of them that have a way to log in.
        self.teams: set[str] = set()
        self.names: set[str] = set()
        self.load()

    @property
    def open_to_all(self) -> bool:
        return not (self._settings.asks_for_keys or self.has_stored_teams)

    def load(self) -> None:
        """Load the file. If it is bad, keep only the old keys that it still has, and raise `UserError`."""
        try:
            self._last_good = self._read()
        except UserError:
            self._keep_only(possible_secrets(self._path) if self._path else [])
            raise
        else:
            self.file_teams, self._file_keys = self._last_good
        finally:
            self._apply()

    async def reload(self) -> None:
        self.load()
        log.info("Read %d API keys from %s", len(self.file_teams), self._path)

    def accept_stored(self, teams: Mapping[str, TeamSettings | None], keys: Mapping[bytes, Key]) -> None:
        self._stored_teams, self._stored_keys = teams, keys
        self.has_stored_teams |= bool(teams)
        self._apply()

    def note_expiries(self) -> None:
        """Find the teams that can still log in. Call this regularly."""
        keys = (*self._file_keys.values(), *self._stored_keys.values())
        with_key = {key.team for key in keys if not key.has_expired}
        self.names = self.teams if self.has_issuer else with_key & self.teams
        self.pools.set_has_several_keys(len(self.names) > 1)

    def find(self, secret: str) -> Key | None:
        """Return the key, even if it has expired."""
        if key := self._stored_keys.get(found := key_hash(secret)):
            return key if key.team in self.teams else None
        key = self._file_keys.get(found)
        return key if key and key.team not in self._stored_teams else None

    def is_admin_key(self, secret: str) -> bool:
        return bool(self._admin_hash and hmac.compare_digest(self._admin_hash, key_hash(secret)))

    def allowance(self, key_name: str | None) -> Allowance:
        """Return a key's allowance. An unknown name has no limits, so check `lacks_key` before its work."""
        if key_name not in self.allowances:
            self.allowances[key_name] = Allowance(key_name, TeamSettings(), self.pools)
        return self.allowances[key_name]

    def lacks_key(self, key_name: str | None) -> bool:
        """Return whether a team has no way to log in here. Work that belongs to no team needs none."""
        return key_name is not None and key_name not in self.names

    def cache_salt(self, key_name: str | None, client_salt: str | None) -> str | None:
        """Return the salt that keeps a team's prompts apart from other teams' in the engines' caches.

        It is the same in every process. Engines get only a hash, since some caches put a salt in file names.
        """
        if key_name is None and not client_salt:
            return None
        # A group is written differently from a team, so it shares nothing with a team of the same name.
        owner = {"group": group} if (group := self.allowance(key_name).limits.cache_group) else key_name
        return hashlib.sha256(encode([owner, client_salt or None])).hexdigest()

    def _read(self) -> tuple[dict[str, KeyEntry], dict[bytes, Key]]:
        """Return the teams and the keys. The first entry for a team has its settings."""
        from_file = read_keys_file(self._path, has_issuer=self.has_issuer) if self._path else []
        teams: dict[str, KeyEntry] = {}
        keys: dict[bytes, Key] = {}
        for name, entry in (*from_file, *self._from_flags):
            teams.setdefault(name, entry)
            for secret in entry.secrets:
                if not secret or key_hash(secret) in keys or self.is_admin_key(secret):
                    raise UserError(f"The API key {name!r} is empty, or the same as another.")
                keys[key_hash(secret)] = Key(name, expires_at=entry.expires_at)
        return teams, keys

    def _keep_only(self, words: list[str]) -> None:
        """Keep the old keys that are among a bad file's words, and the teams without keys that it names."""
        teams, keys = self._last_good
        kept = set(map(key_hash, [*words, *(key for _, entry in self._from_flags for key in entry.secrets)]))
        self._file_keys = {found: keys[found] for found in keys.keys() & kept}
        names = {key.team for key in self._file_keys.values()}
        names |= {name for name, entry in teams.items() if entry.key is None and name in words}
        self.file_teams = {name: teams[name] for name in names}

    def _apply(self) -> None:
        for name in self.file_teams.keys() & self._stored_teams.keys():
            log.error("The API key %r is ignored, since the database has a team of that name", name)
        settings = {name: one for name, one in {**self.file_teams, **self._stored_teams}.items() if one}
        for name, own in settings.items():
            self.allowance(name).set_limits(own)
        self.teams = set(settings)
        self.note_expiries()
