"""Downloads a file that a client has named, from the hosts that the operator allows and from no other."""

from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

MAX_REDIRECTS = 5


class NotFetched(Exception):
    """A failed download. The message continues a sentence whose subject is the file."""


async def fetch(url: str, hosts: Collection[str], on_bytes: Callable[[int], None]) -> bytes:
    """Download a file. The caller sets the timeout. `on_bytes` gets each piece's size, and may raise."""

    async def check_host(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        _check(request.url, hosts)
        return await send(request)

    try:
        _check(URL(url), hosts)
        # The middleware also checks redirects. Compressed content could expand without bound.
        async with (
            aiohttp.ClientSession(middlewares=[check_host], auto_decompress=False) as session,
            session.get(
                url, headers={"Accept-Encoding": "identity"}, max_redirects=MAX_REDIRECTS + 1
            ) as answer,
        ):
            if answer.status != 200:
                raise NotFetched(f"could not be fetched: its server answered {answer.status}")
            pieces = []
            async for piece in answer.content.iter_any():
                on_bytes(len(piece))
                pieces.append(piece)
            return b"".join(pieces)
    except (aiohttp.ClientError, ValueError) as error:
        raise NotFetched(f"could not be fetched ({type(error).__name__})") from None


def _check(url: URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise NotFetched("is not a data:, http: or https: URL")
    if (url.host or "") not in {host.lower() for host in hosts}:
        host = repr((url.host or "")[:80])
        raise NotFetched(
            f"is on the host {host}, which --allowed-media-domains lacks; send it as a data: URL"
        )
