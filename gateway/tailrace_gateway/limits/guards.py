"""The guards that are in force. They are published before any stream names them."""

import asyncio
import logging
from pathlib import Path

from tailrace_gateway import instruments
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.reloading import FileWatch
from tailrace_gateway.types import Caller, GenerationRequest
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.answering import api_key
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.guards.rule_set import NO_RULES, RuleSet
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.writer import Writer
from tailrace_runtime.membership.heartbeats import Presence
from tailrace_runtime.models.cards import PublishedCard
from tailrace_runtime.service.lifecycle import Service
from tailrace_runtime.service.metrics import GUARD_HITS
from tailrace_schemas.records.guards import Guarding
from tailrace_schemas.records.heartbeats import STAGES

log = logging.getLogger("tailrace.gateway")
# Compiling rules can take a second, so a bad file is seldom read again unless it changes.
RETRY_S = 30


class Guards:
    def __init__(self, path: Path | None, service: Service, presence: Presence, checks_tools: bool) -> None:
        """Raise `UserError` for a bad file. With `checks_tools`, this process also applies output rules."""
        self._checks_tools = checks_tools
        self._path, self._service, self._presence = path, service, presence
        self.watch = FileWatch(path, instruments.BAD_GUARDS_FILE, "Keeping the old guards", RETRY_S)
        self._rules = self._read()
        self._keeping: asyncio.Task[None] | None = None
        self._has_warned = False

    @property
    def rules(self) -> RuleSet:
        """Raise `ApiError` on a dispatcher that would let queued work past the gateways' guards."""
        if self._path or self._presence.role != "dispatcher":
            return self._rules
        if not any(beat.rules_hash for beat in self._presence.roster.alive("gateway")):
            return self._rules
        if not self._has_warned:
            self._has_warned = True
            log.error("Queued work waits, because the gateways have guards and this has no --guards-file")
        raise ApiError(503, "This dispatcher has no guards file.", code="unavailable")

    @property
    def rules_hash(self) -> str | None:
        return self._rules.hash if self._rules.rules else None

    async def start(self, cluster: Cluster, writer: Writer) -> None:
        async def put_in_force(rules: RuleSet) -> None:
            card = PublishedCard(cluster, writer, rules.published)
            if rules.rules:
                await with_kafka_timeout(cluster, card.publish())
            if self._keeping:
                self._keeping.cancel()
            self._rules, self._keeping = rules, self._service.spawn(card.keep()) if rules.rules else None
            for name in rules.rules:
                GUARD_HITS.labels(name)
            log.info("Read %d guards from %s", len(rules.rules), self._path)

        async def reload() -> None:
            if (rules := await asyncio.to_thread(self._read)).hash != self._rules.hash:
                await put_in_force(rules)

        if self._path:
            await put_in_force(self._rules)
            self._service.spawn(self.watch.run(reload))

    def guarding(self, generation: GenerationRequest, caller: Caller) -> Guarding | None:
        """Return what a new stream is to run. Any worker may get its lane, so all must be able to."""
        rule_set, writes = self.rules, not (generation.pooling or generation.stops_after)
        names = generation.model.name, generation.model.asked_name
        rules = rule_set.applying("output", caller.key_name, *names) if writes else []
        if generation.mirror_of:
            # A mirror reaches no client, and must not use up a classifier that clients' requests wait for.
            rules = [rule for rule in rules if not (rule.moderator or rule.stage)]
        moderation = generation.moderation if writes else None
        if not (rules or moderation or generation.repetition or caller.input_hits):
            return None
        needed = {STAGES, *(f"stage:{rule.stage}" for rule in rules if rule.stage)}
        for worker in self._presence.roster.alive("pipeline"):
            if lacking := sorted(needed.difference(worker.features)):
                message = f"A pipeline worker lacks what this request's guards need: {', '.join(lacking)}."
                raise ApiError(503, message, code="guards_unavailable")
        changes_text = any(rule.stage or (rule.action != "flag" and not rule.repetition) for rule in rules)
        return Guarding(
            rules_hash=rule_set.hash if rules else None,
            rules=[rule.name for rule in rules],
            changes_text=changes_text or bool(moderation and moderation.blocks),
            json_content=generation.constraint is not None and generation.constraint.json_schema is not None,
            input_hits=dict(caller.input_hits),
            repetition=generation.repetition,
            moderation=moderation,
        )

    def _read(self) -> RuleSet:
        if not self._path:
            return NO_RULES
        paths = [self._path]
        try:
            rules = read_guards(self._path, paths)
        finally:
            self.watch.paths = paths
        for rule in rules.rules.values():
            try:
                if rule.moderator and ("input" in rule.on or self._checks_tools):
                    api_key(rule.moderator)
            except UserError as error:
                raise UserError(f"{self._path}: The rule {rule.name!r}: {error}.") from None
        return rules
