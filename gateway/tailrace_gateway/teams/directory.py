"""Keeps this process's copy of the teams, budgets and prices fresh, so that no request needs a query."""

import asyncio
import contextlib
import logging
import math
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError, database_unavailable
from tailrace_gateway.limits.keys import Keyring
from tailrace_gateway.limits.reloading import FileWatch
from tailrace_gateway.teams import store
from tailrace_gateway.teams.prices import PriceEntry, read_prices
from tailrace_gateway.types import Caller
from tailrace_runtime.concurrency import SharedCall
from tailrace_runtime.database.budgets import Amount, Budget, read_budgets
from tailrace_runtime.database.database import Database
from tailrace_runtime.database.digests import owner_digest
from tailrace_runtime.database.usage_rows import as_text
from tailrace_runtime.kafka.outbox import Refused
from tailrace_runtime.kafka.registry import Registry
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.cluster import BUDGET_PREFIX, TEAMS_KEY, ClusterRecord
from tailrace_schemas.records.heartbeats import OIDC
from tailrace_schemas.records.tokens import BUDGET_SPENT, BUDGET_UNAVAILABLE, PROMPT_OVER_BUDGET, Opened

log = logging.getLogger("tailrace.gateway")
POLL_INTERVAL_S = 0.5
MARK_TIMEOUT_S = 15


class Directory:
    def __init__(
        self,
        settings: StreamSettings,
        keyring: Keyring,
        database: Database,
        registry: Registry,
        presence: Presence,
    ) -> None:
        """Raise `UserError` for a bad prices file."""
        self._settings, self._keyring, self._database = settings, keyring, database
        self._registry, self._presence = registry, presence
        path = settings.prices_file
        self.prices_watch = FileWatch(path, instruments.BAD_PRICES_FILE, "Keeping the old prices")
        self._own_prices = read_prices(path) if path else None
        self._stored_prices: dict[str, PriceEntry] = {}
        self._budgets: dict[str, Budget] = {}
        # This is None until the database has been read.
        self._version: str | None = None
        self._published: tuple[dict[str, int | None], Any] = ({}, None)
        # This raises `ApiError` while the database is down.
        self.refresh = SharedCall(self._refresh)

    @property
    def is_loaded(self) -> bool:
        return self._version is not None

    async def start(self, service: Service) -> None:
        with contextlib.suppress(ApiError):
            await self.refresh()
        self._read_cluster()
        service.spawn(self._keep_polling())
        service.spawn(self._keep_marking())
        service.spawn(self.prices_watch.run(self._reload_prices))

    def is_spent(self, team: str | None) -> bool:
        budget = self._budgets.get(as_text(team or ""))
        return budget is not None and budget.is_spent

    def authorize(self, caller: Caller) -> Caller:
        """Return the caller with only the models that its team may still use.

        Raise `ApiError` for work whose team has lost its keys or spent its budget since it was accepted.
        """
        if self._keyring.lacks_key(caller.key_name):
            raise ApiError(503, "The team has no API key any more.", code="unavailable")
        if self.is_spent(caller.key_name):
            raise ApiError.from_failure(BUDGET_SPENT)
        models, earlier = self._keyring.allowance(caller.key_name).allowed_models, caller.allowed_models
        if isinstance(earlier, list):
            models = [model for model in earlier if models is None or model in models]
        return replace(caller, allowed_models=models)

    def price_and_check(self, opened: Opened) -> None:
        """Set a new stream's price, and refuse it if its team cannot pay. A worker has the last word."""
        if opened.api == "count_tokens" or opened.mirror_of:
            return
        if opened.queued and not self.is_loaded:
            raise database_unavailable("The prices have not been read yet.")
        prices = self._stored_prices if self._own_prices is None else self._own_prices
        if entry := prices.get(opened.model) or prices.get(opened.route or opened.model):
            opened.price = entry.price(is_queued=opened.queued)
        if (budget := self._budget_of(opened.key_name)) is None:
            return
        opened.budgeted = True
        if budget.limit.cost < math.inf and not opened.price:
            message = f"The model {opened.model} has no price, and this team's budget is in money."
            raise ApiError(403, message, param="model", code="model_not_priced")
        if budget.is_spent:
            raise ApiError.from_failure(BUDGET_SPENT)
        if budget.left.buys(Amount.of(opened.price, prompt_tokens=opened.prompt_tokens)) < 1:
            raise ApiError.from_failure(PROMPT_OVER_BUDGET)

    async def mark(self, key: str) -> None:
        """Note in Kafka that there are teams, or a budget, for a process that starts without the database."""
        try:
            await asyncio.wait_for(self._registry.claim(key, ClusterRecord()), MARK_TIMEOUT_S)
        except (TimeoutError, Refused):
            raise ApiError(503, "Kafka did not take a write in time.", code="unavailable") from None

    def _budget_of(self, team: str | None) -> Budget | None:
        if team is None:
            return None
        if budget := self._budgets.get(as_text(team)):
            return budget
        has_own_limit = self._keyring.allowance(team).limits.tokens_per_month is not None
        is_unknown = has_own_limit or (
            not self.is_loaded and self._registry.get(budget_key(team), ClusterRecord)
        )
        if is_unknown and self._database.problem:
            raise ApiError.from_failure(BUDGET_UNAVAILABLE)
        return Budget() if is_unknown else None

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            self._read_cluster()
            # A database that does not answer must not hold up the line above.
            with contextlib.suppress(ApiError, TimeoutError):
                await asyncio.wait_for(self.refresh(), POLL_INTERVAL_S)

    def _read_cluster(self) -> None:
        keyring, presence = self._keyring, self._presence
        keyring.has_stored_teams |= self._registry.get(TEAMS_KEY, ClusterRecord) is not None
        if presence.role == "dispatcher" and not self._settings.oidc_issuer:
            keyring.has_issuer = any(OIDC in beat.features for beat in presence.roster.alive("gateway"))
        keyring.note_expiries()

    async def _refresh(self) -> None:
        own = (
            {name: team.tokens_per_month for name, team in self._keyring.file_teams.items()},
            self._own_prices,
        )
        if is_new := own != self._published:
            await self._database.write(store.publish_files, *own)
            self._published = own
        stored, self._budgets = await self._database.read(_read, self._version)
        if stored:
            self._keyring.accept_stored(stored.teams, stored.keys)
            self._version, self._stored_prices = stored.version, stored.prices
            # A database that was restored or replaced may lack what this process had published.
            limited = {as_text(name) for name, limit in own[0].items() if limit} - stored.teams.keys()
            if not is_new and (limited - self._budgets.keys() or (self._own_prices and not stored.prices)):
                self._published = ({}, None)

    async def _keep_marking(self) -> None:
        """A database that was restored into another Kafka has no marks there."""
        while True:
            for key in (
                *([TEAMS_KEY] if self._keyring.has_stored_teams else []),
                *map(budget_key, self._budgets),
            ):
                with contextlib.suppress(ApiError):
                    await self.mark(key)
            await asyncio.sleep(10 * POLL_INTERVAL_S)

    async def _reload_prices(self) -> None:
        assert self._settings.prices_file is not None
        self._own_prices = read_prices(self._settings.prices_file)
        log.info("Read %d prices from %s", len(self._own_prices), self._settings.prices_file)


def budget_key(team: str) -> str:
    return BUDGET_PREFIX + owner_digest(team)


def _read(connection: Connection, version: str | None) -> tuple[store.Stored | None, dict[str, Budget]]:
    return store.read_if_changed(connection, version), read_budgets(connection)
