"""API keys and their limits. Only a key's name ever leaves this module."""

import hashlib
import math
import re
import time
import tomllib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from tailrace_gateway.errors import ApiError
from tailrace_runtime.errors import UserError
from tailrace_runtime.settings import GatewaySettings
from tailrace_runtime.text_files import read_text

# A key in base 64 may end in `=`, and is not a name for that.
_NAMED = re.compile(r"([\w.@-]{1,64})=([^=].*)")


class KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: SecretStr
    max_concurrent_requests: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)


class Allowance:
    """What one key may still use on this gateway. Output is charged at its end, which can leave a debt."""

    def __init__(
        self, name: str | None, concurrent: int | None = None, per_minute: int | None = None
    ) -> None:
        self.name = name
        self._concurrent, self._per_minute = concurrent, per_minute
        self._open = 0
        self._tokens, self._counted_at = float(per_minute or 0), time.monotonic()

    def check(self) -> None:
        if self._concurrent and self._open >= self._concurrent:
            message = f"This API key may have {self._concurrent} requests running at once."
            raise ApiError(429, message, code="rate_limit_exceeded")
        if self._per_minute and (tokens := self._charge(0)) <= 0:
            message = f"This API key has used its {self._per_minute} tokens per minute."
            wait = max(math.ceil(-tokens * 60 / self._per_minute), 1)
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=wait)

    def begin(self, prompt_tokens: int) -> None:
        self.check()
        self._open += 1
        self._charge(prompt_tokens)

    def end(self, completion_tokens: int) -> None:
        self._open -= 1
        self._charge(completion_tokens)

    def _charge(self, tokens: int) -> float:
        if self._per_minute:
            now = time.monotonic()
            refilled = self._tokens + (now - self._counted_at) * self._per_minute / 60
            self._tokens, self._counted_at = min(refilled, self._per_minute) - tokens, now
        return self._tokens


class Keyring:
    def __init__(self, settings: GatewaySettings) -> None:
        entries = _read_file(settings.api_keys_file) if settings.api_keys_file else []
        entries += [_from_flag(key.get_secret_value()) for key in settings.api_key]
        self._anyone = None if entries else Allowance(None)
        # By digest, so that the time a lookup takes says nothing about a key.
        self._by_digest: dict[bytes, Allowance] = {}
        self._by_name: dict[str | None, Allowance] = {None: self._anyone} if self._anyone else {}
        for name, entry in entries:
            key = entry.key.get_secret_value().strip()
            if not key or _digest(key) in self._by_digest:
                raise UserError(f"The API key {name!r} is empty, or the same as another.")
            allowance = Allowance(name, entry.max_concurrent_requests, entry.tokens_per_minute)
            self._by_digest[_digest(key)] = self._by_name.setdefault(name, allowance)

    @property
    def open_to_all(self) -> bool:
        return self._anyone is not None

    def allowance(self, key_name: str | None) -> Allowance:
        return self._by_name[key_name]

    def identify(self, headers: Mapping[str, str]) -> Allowance:
        if self._anyone:
            return self._anyone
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
