"""Checks the JWTs of an OpenID Connect issuer."""

import asyncio
import logging
import time
from typing import Any

import aiohttp
import jwt

from tailrace_gateway.errors import ApiError
from tailrace_runtime.concurrency import SharedCall

log = logging.getLogger("tailrace.gateway")
# A key that the issuer has withdrawn stops working within this time.
REFRESH_INTERVAL_S = 60
# A token with an unknown key makes the gateway fetch the keys again, but no more often than this.
SHORTEST_INTERVAL_S = 1
FETCH_TIMEOUT_S = 5
LEEWAY_S = 1
# With a symmetric algorithm, anyone could sign a token with the issuer's public key.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]


class Issuer:
    def __init__(self, url: str, audience: str) -> None:
        self._url, self._audience = url, audience
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = 0.0
        self._problem: str | None = None
        self._fetch = SharedCall(self._fetch_keys)

    async def run(self) -> None:
        while True:
            await self._fetch()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    async def claims(self, token: str) -> dict[str, Any]:
        try:
            key = await self._key(jwt.get_unverified_header(token))
            return jwt.decode(
                token,
                key,
                _ALGORITHMS,
                audience=self._audience,
                issuer=[self._url.rstrip("/"), self._url.rstrip("/") + "/"],
                leeway=LEEWAY_S,
                options={"require": ["exp", "sub"], "verify_iat": False},
            )
        # A key of another type than the token's algorithm raises TypeError.
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            reason = str(error)[:200].removesuffix(".")
            raise ApiError(401, f"The token is not valid: {reason}.", code="invalid_api_key") from None

    async def _key(self, header: dict[str, Any]) -> Any:
        if header.get("alg") not in _ALGORITHMS:
            raise jwt.InvalidAlgorithmError("Its algorithm is not allowed")
        if not self._matching(header):
            await self._fetch()
        if found := self._matching(header):
            return found[0].key
        if self._problem:
            raise ApiError(503, "The issuer's keys cannot be fetched; try again.", code="unavailable")
        raise jwt.InvalidKeyError("The issuer has no key with its id")

    def _matching(self, header: dict[str, Any]) -> list[jwt.PyJWK]:
        return [key for key in self._keys if header.get("kid") in (None, key.key_id)]

    async def _fetch_keys(self) -> None:
        """Keep the old keys while the issuer is down."""
        await asyncio.sleep(self._fetched_at + SHORTEST_INTERVAL_S - time.monotonic())
        try:
            timeout = aiohttp.ClientTimeout(total=FETCH_TIMEOUT_S)
            async with aiohttp.ClientSession(
                timeout=timeout, raise_for_status=True, trust_env=True
            ) as session:
                found = await session.get(f"{self._url.rstrip('/')}/.well-known/openid-configuration")
                keys = await session.get((await found.json(content_type=None))["jwks_uri"])
                key_set = jwt.PyJWKSet((await keys.json(content_type=None))["keys"])
            self._keys, self._problem = [key for key in key_set.keys if key.public_key_use != "enc"], None
        except (
            aiohttp.ClientError,
            TimeoutError,
            jwt.PyJWTError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            if self._problem != repr(error):
                log.error("Cannot fetch the keys of %s: %r", self._url, error)
            self._problem = repr(error)
        self._fetched_at = time.monotonic()
