"""API keys. Only a key's name ever leaves this module."""

import hashlib
import logging
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr, ValidationError

from tailrace_gateway.admission.allowance import Allowance, KeyLimits, Pools
from tailrace_gateway.crew import ALONE, Crew
from tailrace_gateway.errors import ApiError
from tailrace_runtime.codec import encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import StreamSettings
from tailrace_runtime.text_files import read_text

log = logging.getLogger("tailrace.gateway")
# A key in base 64 may end in `=`, and is not a name for that.
_NAMED = re.compile(r"([\w.@-]{1,64})=([^=].*)")
_NEXT_IN_A_LIST = re.compile(r",\s*([\w.@-]{1,64}=[^=]|$)")


class KeyEntry(KeyLimits):
    # Several while one is being replaced.
    key: SecretStr | Annotated[list[SecretStr], Field(min_length=1)]

    @property
    def secrets(self) -> list[str]:
        keys = self.key if isinstance(self.key, list) else [self.key]
        return [key.get_secret_value().strip() for key in keys]


class Keyring:
    def __init__(self, settings: StreamSettings, crew: Crew = ALONE) -> None:
        self._path = settings.api_keys_file
        self._from_flags = [_from_flag(key.get_secret_value()) for key in settings.api_key]
        self.open_to_all = not (self._path or self._from_flags)
        self.pools = Pools(settings, has_several_keys=False, crew=crew)
        # Also of keys that were removed, whose streams may still run.
        self.allowances: dict[str | None, Allowance] = {}
        # By digest, so that the time a lookup takes says nothing about a key.
        self._by_digest: dict[bytes, Allowance] = {}
        self.names: set[str] = set()
        self.load()

    def load(self) -> None:
        """Raises `UserError`, and then changes nothing."""
        entries = [*(_read_file(self._path) if self._path else []), *self._from_flags]
        names: dict[bytes, str] = {}
        limits: dict[str, KeyLimits] = {}
        for name, entry in entries:
            limits.setdefault(name, entry)
            for key in entry.secrets:
                if not key or _digest(key) in names:
                    raise UserError(f"The API key {name!r} is empty, or the same as another.")
                names[_digest(key)] = name
        for name, own in limits.items():
            self.allowance(name).set_limits(own)
        self._by_digest = {digest: self.allowance(name) for digest, name in names.items()}
        self.names = set(limits)
        self.pools.set_rivalry(len(limits) > 1)

    def allowance(self, key_name: str | None) -> Allowance:
        """A name that was never listed has no limits, so check `lacks_key` before starting its work."""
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
        return hashlib.sha256(encode([key_name, client_salt or None])).hexdigest()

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
    # The same on every gateway, and too slow to compute for guessing a weak key from it.
    name = hashlib.pbkdf2_hmac("sha256", _digest(text), b"tailrace key name", 100_000).hex()[:12]
    return f"key-{name}", KeyEntry(key=SecretStr(text))


def _read_file(path: Path) -> list[tuple[str, KeyEntry]]:
    try:
        tables = tomllib.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not TOML: {error}.") from None
    if not tables:
        raise UserError(f"{path} holds no API key.")
    entries = []
    for name, table in tables.items():
        try:
            entries.append(
                (name, KeyEntry.model_validate({"key": table} if isinstance(table, str | list) else table))
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{path}: {'.'.join(map(str, (name, *problem['loc'][:1])))}: {problem['msg']}."
            ) from None
    return entries
