"""Reads the teams of `--api-keys-file` and `--api-key`."""

import contextlib
import hashlib
import logging
import math
import re
import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr, ValidationError

from tailrace_runtime.encoding.text import decode, read_toml
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.teams import TeamSettings
from tailrace_schemas.api.usage import Time

log = logging.getLogger("tailrace.gateway")
# A base64 key may end in `=`, which must not be mistaken for the form NAME=KEY.
_NAMED = re.compile(r"([\w.@-]{1,64})=([^=].*)")
_NEXT_IN_A_LIST = re.compile(r",\s*([\w.@-]{1,64}=[^=]|$)")

# This splits a keys file into comments, strings and words, even if the file is not valid TOML.
_COMMENT_STRING_OR_WORD = re.compile(
    r"""(?:#|^[ \t]*(?:;|//)).*|("(?:\\.|[^"\\\n])*"|'[^'\n]*')|([\w.~+/-]+=*)""", re.MULTILINE
)


class KeyEntry(TeamSettings):
    # A team has several keys while it rotates them, and needs none if it logs in through an issuer.
    key: SecretStr | Annotated[list[SecretStr], Field(min_length=1)] | None = None
    expires: Time | None = None

    @property
    def secrets(self) -> list[str]:
        keys = self.key if isinstance(self.key, list) else [] if self.key is None else [self.key]
        return [key.get_secret_value().strip() for key in keys]

    @property
    def expires_at(self) -> float:
        return self.expires.timestamp() if self.expires else math.inf


def key_hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def from_flag(text: str) -> tuple[str, KeyEntry]:
    advice = "Separate keys with spaces, as in TAILRACE_API_KEY='a=KEY b=KEY'."
    if _NAMED.fullmatch(text) and _NEXT_IN_A_LIST.search(text):
        raise UserError(f"--api-key (TAILRACE_API_KEY) has keys with commas between them. {advice}")
    if "," in text:
        log.warning("An API key has a comma in it, and counts as one key. %s", advice)
    if named := _NAMED.fullmatch(text):
        return named[1], KeyEntry(key=SecretStr(named[2]))
    # The name is the same on every gateway, and too slow to compute for brute-forcing a weak key from it.
    name = hashlib.pbkdf2_hmac("sha256", key_hash(text), b"tailrace key name", 100_000).hex()[:12]
    return f"key-{name}", KeyEntry(key=SecretStr(text))


def possible_secrets(path: Path) -> list[str]:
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


def read_keys_file(path: Path, *, has_issuer: bool) -> list[tuple[str, KeyEntry]]:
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
        if "key" not in fields and not has_issuer:
            raise UserError(f"{path}: {name}.key: Field required.")
    return entries
