"""The digests under which the database knows API keys, users and lines. Their names may be any text."""

import hashlib
from collections.abc import Iterable
from typing import Any

from tailrace_schemas.api.base import MAX_LABEL_LENGTH


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def owner_digest(key_name: str | None) -> str:
    return "open" if key_name is None else digest(key_name, 32)


def user_digests(names: Iterable[str | None]) -> set[str]:
    """A long name is cut first, as a gateway cuts it in a request."""
    return {digest(name[:MAX_LABEL_LENGTH]) for name in names if name}


def users_named(body: Any) -> list[str]:
    """Return the names that a request's body gives its user. The body may be invalid."""
    fields = body if isinstance(body, dict) else {}
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    named = (fields.get("user"), fields.get("safety_identifier"), metadata.get("user_id"))
    return [str(user)[:MAX_LABEL_LENGTH] for user in named if isinstance(user, str | int)]


def users_in(body: Any) -> set[str]:
    return user_digests(users_named(body))


def as_column(digests: Iterable[str]) -> str:
    return " ".join(sorted(digests))
