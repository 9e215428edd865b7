"""API keys. Only a key's name ever leaves this module."""

import contextlib
import hashlib
import logging
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr, ValidationError

from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.allowance import Allowance, KeyLimits, Pools
from tailrace_gateway.limits.worker_group import ALONE, WorkerGroup
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.encoding.text import decode, read_toml
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import StreamSettings

log = logging.getLogger("tailrace.gateway")
# A base64 key may end in `=`, which must not be mistaken for the form NAME=KEY.
_NAMED = re.compile(r"([\w.@-]{1,64})=([^=].*)")
_NEXT_IN_A_LIST = re.compile(r",\s*([\w.@-]{1,64}=[^=]|$)")

# This splits a keys file into comments, strings and words, even if the file is not valid TOML.
_COMMENT_STRING_OR_WORD = re.compile(
    r"""(?:#|^[ \t]*(?:;|//)).*|("(?:\\.|[^"\\\n])*"|'[^'\n]*')|([\w.~+/-]+=*)""", re.MULTILINE
)


class KeyEntry(KeyLimits):
    # A team has several keys while it rotates them.
    key: SecretStr | Annotated[list[SecretStr], Field(min_length=1)]
    cache_group: str | None = Field(default=None, min_length=1)

    @property
    def secrets(self) -> list[str]:
        keys = self.key if isinstance(self.key, list) else [self.key]
        return [key.get_secret_value().strip() for key in keys]


class Keyring:
    def __init__(self, settings: StreamSettings, worker_group: WorkerGroup = ALONE) -> None:
        self._path = settings.api_keys_file
        self._from_flags = [_from_flag(key.get_secret_value()) for key in settings.api_key]
        self.open_to_all = not (self._path or self._from_flags)
        self.pools = Pools(settings, worker_group)
        # This includes removed keys, whose streams may still be running.
        self.allowances: dict[str | None, Allowance] = {}
        # Keys are looked up by digest, so that the time of a lookup reveals nothing about a key.
        self._by_digest: dict[bytes, Allowance] = {}
        self._last_good: dict[bytes, Allowance] = {}
        self._cache_groups: dict[str | None, str | None] = {}
        self.names: set[str] = set()
        self.load()

    def load(self) -> None:
        """Load the keys. For a bad file, keep only the old keys that it still has, and raise `UserError`."""
        try:
            self._last_good = self._read()
        except UserError:
            secrets = _possible_secrets(self._path) if self._path else []
            secrets += [key for _, entry in self._from_flags for key in entry.secrets]
            still_there = self._last_good.keys() & map(_digest, secrets)
            self._accept({digest: self._last_good[digest] for digest in still_there})
            raise
        self._accept(self._last_good)

    async def reload(self) -> None:
        self.load()
        log.info("Read %d API keys from %s", len(self.names), self._path)

    def _accept(self, by_digest: dict[bytes, Allowance]) -> None:
        self._by_digest = by_digest
        self.names = {allowance.name for allowance in by_digest.values() if allowance.name is not None}
        self.pools.set_has_several_keys(len(self.names) > 1)

    def _read(self) -> dict[bytes, Allowance]:
        """Set every team's limits and cache group, and return the keys. An error changes nothing."""
        entries = [*(_read_file(self._path) if self._path else []), *self._from_flags]
        names: dict[bytes, str] = {}
        limits: dict[str, KeyEntry] = {}
        for name, entry in entries:
            limits.setdefault(name, entry)
            for key in entry.secrets:
                if not key or _digest(key) in names:
                    raise UserError(f"The API key {name!r} is empty, or the same as another.")
                names[_digest(key)] = name
        for name, own in limits.items():
            self.allowance(name).set_limits(own)
            self._cache_groups[name] = own.cache_group
        return {digest: self.allowance(name) for digest, name in names.items()}

    def allowance(self, key_name: str | None) -> Allowance:
        """Return a key's allowance. An unknown name has no limits, so check `lacks_key` before its work."""
        if key_name not in self.allowances:
            self.allowances[key_name] = Allowance(key_name, KeyLimits(), self.pools)
        return self.allowances[key_name]

    def lacks_key(self, key_name: str | None) -> bool:
        """Return whether a team has no key here. Work that belongs to no team needs none."""
        return key_name is not None and key_name not in self.names

    def cache_salt(self, key_name: str | None, client_salt: str | None) -> str | None:
        """Return the salt that keeps a team's prompts apart from other teams' in the engines' caches.

        It is the same in every process. Engines get only a hash, since some caches put a salt in file names.
        """
        if key_name is None and not client_salt:
            return None
        # A group is written differently from a team, so it shares nothing with a team of the same name.
        owner = {"group": group} if (group := self._cache_groups.get(key_name)) else key_name
        return hashlib.sha256(encode([owner, client_salt or None])).hexdigest()

    def identify(self, headers: Mapping[str, str]) -> Allowance:
        if self.open_to_all:
            return self.allowance(None)
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in offered:
            if allowance := self._by_digest.get(_digest(key)):
                return allowance
        problem = "The API key is not valid." if any(offered) else "An API key is needed."
        message = f"{problem} Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _from_flag(text: str) -> tuple[str, KeyEntry]:
    advice = "Separate keys with spaces, as in TAILRACE_API_KEY='a=KEY b=KEY'."
    if _NAMED.fullmatch(text) and _NEXT_IN_A_LIST.search(text):
        raise UserError(f"--api-key (TAILRACE_API_KEY) has keys with commas between them. {advice}")
    if "," in text:
        log.warning("An API key has a comma in it, and counts as one key. %s", advice)
    if named := _NAMED.fullmatch(text):
        return named[1], KeyEntry(key=SecretStr(named[2]))
    # The name is the same on every gateway, and too slow to compute for brute-forcing a weak key from it.
    name = hashlib.pbkdf2_hmac("sha256", _digest(text), b"tailrace key name", 100_000).hex()[:12]
    return f"key-{name}", KeyEntry(key=SecretStr(text))


def _possible_secrets(path: Path) -> list[str]:
    """Return the strings and words of a bad keys file. A key that was commented out is not among them."""
    try:
        text = decode(path.read_bytes(), "replace")
    except OSError:
        return []
    found = []
    for string, word in _COMMENT_STRING_OR_WORD.findall(text):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            found.append(tomllib.loads(f"key = {string}")["key"].strip() if string else word)
    return found


def _read_file(path: Path) -> list[tuple[str, KeyEntry]]:
    if not (tables := read_toml(path)):
        raise UserError(f"{path} holds no API key.")
    entries = []
    for name, table in tables.items():
        fields = {"key": table} if isinstance(table, str | list) else table
        try:
            entries.append((name, KeyEntry.model_validate(fields)))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, (name, *problem["loc"][:1])))
            raise UserError(f"{path}: {place}: {problem['msg']}.") from None
    return entries
