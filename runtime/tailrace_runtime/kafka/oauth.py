"""Tokens for SASL OAUTHBEARER: from an OIDC token endpoint, or signed for AWS MSK."""

import asyncio
import time
from abc import abstractmethod
from base64 import b64encode
from urllib.parse import quote_plus

import aiohttp
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError
from pydantic import BaseModel, Field, ValidationError

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.extras import install_command
from tailrace_runtime.service.settings import KafkaSettings

TIMEOUT_S = 10


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """A failure to get a token. aiokafka retries its own errors, while others end its background tasks."""


class TokenRefused(NoToken):
    """A refusal that lasts until somebody changes the credentials."""


class _Provider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches a token for new connections. Faust's thread calls it too, so it is tied to no event loop."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._token = ""
        self._renew_at = self._expires_at = float("-inf")

    async def token(self) -> str:
        """Return a token. Renew it at half its lifetime, and use the old token while renewal fails."""
        now = time.monotonic()
        if now >= self._renew_at:
            try:
                self._token, seconds = await self._fetch()
                self._renew_at, self._expires_at = now + seconds / 2, now + seconds
            except NoToken:
                if time.monotonic() >= self._expires_at:
                    raise
        return self._token

    def extensions(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self._settings.kafka_oauth_extension)

    @abstractmethod
    async def _fetch(self) -> tuple[str, float]:
        """Return a new token and its lifetime in seconds."""


class _TokenAnswer(BaseModel):
    access_token: str = Field(min_length=1)
    expires_in: float = 60


class _OidcProvider(_Provider):
    """The client credentials grant of RFC 6749."""

    async def _fetch(self) -> tuple[str, float]:
        settings = self._settings
        assert settings.kafka_oauth_token_url and settings.kafka_oauth_client_id
        assert settings.kafka_oauth_client_secret
        form = {"grant_type": "client_credentials"}
        if settings.kafka_oauth_scope:
            form["scope"] = settings.kafka_oauth_scope
        # Section 2.3.1 requires the id and the secret to be form-encoded before they are joined.
        login = (settings.kafka_oauth_client_id, settings.kafka_oauth_client_secret.get_secret_value())
        headers = {"Authorization": "Basic " + b64encode(":".join(map(quote_plus, login)).encode()).decode()}
        url, timeout = settings.kafka_oauth_token_url, aiohttp.ClientTimeout(TIMEOUT_S)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.post(url, data=form, headers=headers, allow_redirects=False) as response,
            ):
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoToken(f"the token endpoint {url} gave no answer ({type(error).__name__})") from None
        if status >= 500 or status == 429:
            raise NoToken(f"the token endpoint {url} answered {status}")
        if status != 200:
            raise TokenRefused(f"the token endpoint {url} answered {status} for this client id and secret")
        try:
            answer = _TokenAnswer.model_validate_json(body)
        except ValidationError:
            raise TokenRefused(f"the answer of the token endpoint {url} holds no access_token") from None
        return answer.access_token, answer.expires_in


class _MskProvider(_Provider):
    """Signs with whatever credentials the AWS SDK finds."""

    def __init__(self, settings: KafkaSettings) -> None:
        super().__init__(settings)
        try:
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        except ImportError:
            raise UserError(f"--kafka-aws-region needs an extra: {install_command('msk')}") from None
        self._sign = MSKAuthTokenProvider.generate_auth_token

    async def _fetch(self) -> tuple[str, float]:
        try:
            token, expires_ms = await asyncio.to_thread(self._sign, self._settings.kafka_aws_region)
        except Exception as error:
            raise NoToken(f"AWS's signer gave no token ({type(error).__name__}: {error})") from None
        # The credentials behind a signature may expire long before it does, and signing costs little.
        return token, min(expires_ms / 1000 - time.time(), 60)


def token_provider(settings: KafkaSettings) -> AbstractTokenProvider:
    oidc = (
        settings.kafka_oauth_token_url,
        settings.kafka_oauth_client_id,
        settings.kafka_oauth_client_secret,
    )
    if settings.kafka_aws_region and not any(oidc):
        return _MskProvider(settings)
    if all(oidc) and not settings.kafka_aws_region:
        return _OidcProvider(settings)
    raise UserError(
        "OAUTHBEARER needs either --kafka-oauth-token-url, --kafka-oauth-client-id and "
        "--kafka-oauth-client-secret, or --kafka-aws-region."
    )
