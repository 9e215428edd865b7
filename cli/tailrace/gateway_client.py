"""An HTTP client of a gateway, for the commands that need no Kafka."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import aiohttp
from pydantic import Field, SecretStr

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import Settings


class Unavailable(UserError):
    pass


class ClientSettings(Settings):
    url: str = Field(default="http://127.0.0.1:8000", pattern=r"^https?://.", description="Gateway URL.")
    api_key: SecretStr | None = Field(default=None, description="An API key (default: OPENAI_API_KEY).")

    @property
    def key(self) -> str | None:
        return self.api_key.get_secret_value() if self.api_key else os.environ.get("OPENAI_API_KEY")


class GatewayClient:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url.rstrip("/").removesuffix("/v1")

    async def json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        async with self.call(method, path, **options) as response:
            return dict(await response.json())

    async def items(self, path: str, **query: Any) -> AsyncIterator[dict[str, Any]]:
        """Yield the items of a list, from all of its pages."""
        while True:
            page = await self.json("GET", path, params=query)
            for item in page["data"]:
                yield item
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    @contextlib.asynccontextmanager
    async def call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._url + path, **options) as response:
                if not response.ok:
                    kind = Unavailable if response.status in (429, 502, 503, 504) else UserError
                    raise kind(f"{self._url} answered {response.status}: {await _reason(response)}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(
                f"Cannot use the gateway at {self._url} (--url): {str(error) or 'no answer'}."
            ) from None


@contextlib.asynccontextmanager
async def connect(settings: ClientSettings) -> AsyncIterator[GatewayClient]:
    key = (settings.key or "").strip()
    if not key.isprintable():
        raise UserError("The key has a line break or another control character in it.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=120)
    async with aiohttp.ClientSession(timeout=timeout, headers=headers) as session:
        yield GatewayClient(session, settings.url)


def segment(argument: str) -> str:
    """Return a name from the command line as one segment of a path."""
    if not argument.strip("."):
        raise UserError(f"{argument!r} is not a name or an id.")
    return quote(argument, safe="")


async def _reason(response: aiohttp.ClientResponse) -> str:
    try:
        return str((await response.json())["error"]["message"])
    except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
        return f"{response.reason}."
