"""Finds out who is calling, and whether the route is theirs."""

import asyncio
import contextlib
from collections.abc import Mapping

from tailrace_gateway.api.admin import OPERATOR_PATHS
from tailrace_gateway.errors import ApiError
from tailrace_gateway.http.oidc import Issuer
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.teams.directory import Directory
from tailrace_gateway.teams.store import KEY_PREFIX
from tailrace_gateway.types import Caller
from tailrace_runtime.service.settings import GatewaySettings
from tailrace_schemas.api.base import MAX_LABEL_LENGTH

# Besides its own routes, the admin key opens the console's view of the cluster and of any stream.
_ALSO_FOR_OPERATORS = ("/console/cluster", "/console/streams/")
NEW_KEY_WAIT_S = 1


class Access:
    def __init__(self, settings: GatewaySettings, keyring: Keyring, directory: Directory) -> None:
        self._settings, self._keyring, self._directory = settings, keyring, directory
        url, audience = settings.oidc_issuer, settings.oidc_audience
        self.issuer = Issuer(url, audience) if url and audience else None

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        keyring = self._keyring
        if keyring.open_to_all:
            return Caller()
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        offered = [secret for secret in (bearer, headers.get("x-api-key")) if secret]
        if not any(map(keyring.find, offered)) and any(secret.startswith(KEY_PREFIX) for secret in offered):
            await self._look_for_new_keys()
        problem = "The API key is not valid." if offered else "An API key is needed."
        for secret in offered:
            if (key := keyring.find(secret)) and not key.has_expired:
                return Caller(key.team, key_id=key.id)
            if keyring.is_admin_key(secret):
                return Caller(is_operator=True)
            problem = "The API key has expired." if key else problem
        for secret in offered:
            if self.issuer and secret.count(".") == 2:
                return await self._from_token(await self.issuer.claims(secret), headers.get("OpenAI-Project"))
        message = f"{problem} Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")

    def check_route(self, caller: Caller, path: str) -> None:
        if path.startswith(OPERATOR_PATHS) and not caller.is_operator:
            why = (
                "needs the admin key"
                if self._settings.admin_key
                else "is closed, as the gateway has no --admin-key"
            )
            raise ApiError(403, f"This route {why}.", code="operator_only")
        if caller.is_operator and not path.startswith(OPERATOR_PATHS + _ALSO_FOR_OPERATORS):
            raise ApiError(403, "The admin key belongs to no team. Use a team's key here.", code="team_only")

    async def _look_for_new_keys(self) -> None:
        """Another gateway may have made a key or a team just now. All callers share one query at a time."""
        with contextlib.suppress(ApiError, TimeoutError):
            await asyncio.wait_for(self._directory.refresh(), NEW_KEY_WAIT_S)
        if not self._directory.is_loaded:
            raise ApiError(503, "The teams cannot be read from the database; try again.", code="unavailable")

    async def _from_token(self, claims: Mapping[str, object], chosen: str | None) -> Caller:
        claim = self._settings.oidc_team_claim
        value = claims.get(claim)
        named = {name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)}
        named &= {chosen} if chosen else named
        if not named & self._keyring.teams:
            await self._look_for_new_keys()
        teams = named & self._keyring.teams
        if len(teams) > 1:
            message = "The token names several teams. Choose one with the header `OpenAI-Project`."
            raise ApiError(401, message, code="invalid_api_key")
        if not teams:
            wanted = "the team in `OpenAI-Project`" if chosen else "a team that exists"
            raise ApiError(
                401, f"The token's claim `{claim}` does not name {wanted}.", code="invalid_api_key"
            )
        user = str(claims["sub"])[:MAX_LABEL_LENGTH].encode(errors="replace").decode()
        return Caller(teams.pop(), user=user)
