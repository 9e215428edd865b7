"""API keys. Only a key's name ever leaves this module."""

import hashlib
import logging
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr, ValidationError

from tailrace_gateway.admission.allowance import Allowance, KeyLimits, Pools
from tailrace_gateway.errors import ApiError
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import GatewaySettings
from tailrace_runtime.text_files import read_text

log = logging.getLogger("tailrace.gateway")
# A key in base 64 may end in `=`, and is not a name for that.
_NAMED = re.compile(r"([\w.@-]{1,64})=([^=].*)")
_NEXT_IN_A_LIST = re.compile(r",\s*([\w.@-]{1,64}=[^=]|$)")


class KeyEntry(KeyLimits):
    key: SecretStr


class Keyring:
    def __init__(self, settings: GatewaySettings) -> None:
        entries = _read_file(settings.api_keys_file) if settings.api_keys_file else []
        entries += [_from_flag(key.get_secret_value()) for key in settings.api_key]
        self.open_to_all = not entries
        pools = Pools(settings, has_several_keys=len({name for name, _ in entries}) > 1)
        self._by_name: dict[str | None, Allowance] = {}
        if self.open_to_all:
            self._by_name[None] = Allowance(None, KeyLimits(), pools)
        # By digest, so that the time a lookup takes says nothing about a key.
        self._by_digest: dict[bytes, Allowance] = {}
        for name, entry in entries:
            key = entry.key.get_secret_value().strip()
            if not key or _digest(key) in self._by_digest:
                raise UserError(f"The API key {name!r} is empty, or the same as another.")
            self._by_digest[_digest(key)] = self._by_name.setdefault(name, Allowance(name, entry, pools))

    def allowance(self, key_name: str | None) -> Allowance:
        return self._by_name[key_name]

    def identify(self, headers: Mapping[str, str]) -> Allowance:
        if self.open_to_all:
            return self._by_name[None]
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
                (name, KeyEntry.model_validate({"key": table} if isinstance(table, str) else table))
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{path}: {'.'.join(map(str, (name, *problem['loc'])))}: {problem['msg']}."
            ) from None
    return entries
