"""Makes the slow calls that stages and input rules ask for."""

import asyncio
import logging
import os
from collections.abc import Awaitable
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError

from tailrace_runtime.encoding.json_values import dumps, loads
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.moderation import ModerationRuleStage
from tailrace_runtime.stages import Verdict
from tailrace_runtime.stages.chain import Question
from tailrace_schemas.records.guards import Moderator

log = logging.getLogger("tailrace.guards")
MAX_CONNECTIONS_PER_SERVER = 64
MAX_RESPONSE_BYTES = 1 << 20
MAX_ANSWER_BYTES = 64 << 10


class _Result(BaseModel):
    flagged: bool
    categories: dict[str, bool | None] = {}
    category_scores: dict[str, float | None] = {}
    category_applied_input_types: dict[str, list[str]] = {}

    def matches(self, moderator: Moderator) -> bool:
        if not moderator.categories and moderator.threshold is None:
            return self.flagged
        values = self.categories if moderator.threshold is None else self.category_scores
        # A server lists no input type for a category that its model does not know.
        judged = {
            name.casefold(): value
            for name, value in values.items()
            if value is not None and self.category_applied_input_types.get(name) != []
        }
        wanted = [name.casefold() for name in moderator.categories] or list(judged)
        if unknown := [name for name in wanted if name not in judged]:
            raise UserError(f"the classifier has no category {unknown[0]!r}, only {', '.join(judged)}")
        if moderator.threshold is None:
            return any(judged[name] for name in wanted)
        return any(judged[name] >= moderator.threshold for name in wanted)


class _Response(BaseModel):
    results: list[_Result]


def api_key(moderator: Moderator) -> str | None:
    if moderator.api_key_env and not os.environ.get(moderator.api_key_env):
        raise UserError(f"the variable {moderator.api_key_env} is not set")
    return os.environ[moderator.api_key_env].strip() if moderator.api_key_env else None


class Answerer:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def answer(self, question: Question) -> Verdict:
        stage = question.stage

        async def call() -> Any:
            if isinstance(stage, ModerationRuleStage):
                (matches,) = await self.moderate(stage.moderator, [question.content])
                return matches
            # The stage gets the answer as recovery would give it, which is after a trip through JSON.
            if len(encoded := dumps(await stage.answer(question.content))) > MAX_ANSWER_BYTES:
                raise UserError(f"the answer has more than {MAX_ANSWER_BYTES} bytes")
            return loads(encoded)

        return Verdict(question.number, *await attempt(question.rule, stage.timeout, call()))

    async def moderate(self, moderator: Moderator, texts: list[str]) -> list[bool]:
        """Return for each text whether the rule matches it."""
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, limit_per_host=MAX_CONNECTIONS_PER_SERVER)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        body = {"input": texts if len(texts) > 1 else texts[0]}
        body |= {"model": moderator.model} if moderator.model else {}
        headers = {"Authorization": f"Bearer {key}"} if (key := api_key(moderator)) else {}
        async with self._session.post(
            moderator.url, json=body, headers=headers, allow_redirects=False
        ) as response:
            if response.status != 200:
                raise UserError(f"the server answered with the status {response.status}")
            data = b""
            async for chunk in response.content.iter_any():
                if len(data := data + chunk) > MAX_RESPONSE_BYTES:
                    raise UserError(f"the server's answer has more than {MAX_RESPONSE_BYTES} bytes")
        try:
            results = _Response.model_validate_json(data).results
        except ValidationError:
            results = []
        if len(results) != len(texts):
            raise UserError("the server did not answer with one moderation result for each text")
        return [result.matches(moderator) for result in results]


async def attempt(rule: str, timeout_s: float, call: Awaitable[Any]) -> tuple[Any, str | None]:
    """Return a call's result, or else why it failed. An unknown error may quote the text, and is not kept."""
    try:
        async with asyncio.timeout(timeout_s):
            return await call, None
    except TimeoutError:
        problem = f"no answer within {timeout_s:g} s"
    except (UserError, aiohttp.ClientConnectorError) as error:
        problem = str(error)
    except Exception as error:
        problem = type(error).__name__
    log.warning("The check of the rule %r failed: %s", rule, problem)
    return None, problem
