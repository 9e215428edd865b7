"""Applies the input rules to a request's body."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.operations import JsonBody, Operation
from tailrace_gateway.api.common.sampling import check_token_ids, is_token_ids
from tailrace_gateway.api.common.validation import parse, parse_part
from tailrace_gateway.api.guarding.classifier import ClusterClassifier
from tailrace_gateway.api.guarding.texts import CONVERSATION_FIELDS, Text, with_changed_texts
from tailrace_gateway.errors import ApiError
from tailrace_gateway.limits.guards import Guards
from tailrace_gateway.offload import offload
from tailrace_gateway.routing.catalog import ModelCatalog
from tailrace_gateway.types import Caller
from tailrace_runtime.guards.answering import Answerer, attempt
from tailrace_runtime.guards.json_redactor import JsonRedactor, decoded
from tailrace_runtime.guards.moderation import MAX_PASSAGE
from tailrace_runtime.guards.redactor import Redactor, joined
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.service.metrics import GUARD_HITS
from tailrace_schemas.api.base import UserFields
from tailrace_schemas.api.generation import ModerationOptions
from tailrace_schemas.records.guards import Rule, Side

# Searching a byte can take this many times as long as other work on it.
SEARCH_WEIGHT = 32
TEXTS_PER_CALL = 32
SIDES: tuple[Side, ...] = ("input", "output")


class InputGuard:
    def __init__(self, guards: Guards, catalog: ModelCatalog, classifier: ClusterClassifier) -> None:
        self._guards, self._catalog, self._classifier = guards, catalog, classifier
        self.answerer = Answerer()

    async def check(self, operation: Operation, body: JsonBody, caller: Caller) -> tuple[JsonBody, Caller]:
        """Return the redacted body, and the caller with what was found. Raise `ApiError` for a block."""
        is_read = bool(operation.prepare or operation.has_input)
        if not (is_read or operation.counts_tokens):
            return body, caller
        rule_set, model = self._guards.rules, body.fields.get("model")
        name = model if model and isinstance(model, str) else None
        # A route's target is chosen later, so the rules of all its targets apply.
        targets = self._catalog.routes.served_names(name) if name else ()
        rules = rule_set.applying("input", caller.key_name, name, *targets)
        is_requested = (
            bool(body.fields.get("moderation")) and "moderation" in operation.bodies[0].model_fields
        )
        if not (rules or is_requested):
            return body, caller
        check = _Check(rule_set, rules)
        body = body._replace(fields=await self._with_checked_tokens(operation, body, caller, check))
        # A classifier of this cluster may be the moderator, and must not wait for itself.
        moderates = is_read and operation.path not in ("/v1/moderations", "/classify")
        fields = await self._apply(check, body, rules if moderates else [])
        moderation = await self._judge(fields, check.texts, caller) if is_requested and is_read else None
        return body._replace(fields=fields), replace(
            caller, input_hits=check.hits, input_moderation=moderation
        )

    async def check_tool_data(self, body: JsonBody, team: str | None, model: str) -> tuple[Any, Counter[str]]:
        """Return the redacted fields, and the matches. The model and the client both get what a tool says."""
        rule_set, targets = self._guards.rules, self._catalog.routes.served_names(model)
        applying = {rule.name for side in SIDES for rule in rule_set.applying(side, team, model, *targets)}
        rules = [rule for name, rule in rule_set.rules.items() if name in applying]
        check = _Check(rule_set, rules)
        return await self._apply(check, body, rules) if rules else body.fields, check.hits

    async def _apply(self, check: "_Check", body: JsonBody, moderating: list[Rule]) -> dict[str, Any]:
        fields = await offload(body.weight * SEARCH_WEIGHT, with_changed_texts, body.fields, check.redact)
        for rule in moderating:
            if rule.moderator and (flagged := await self._flagged(rule, check.texts)):
                fields = await offload(body.weight, check.act_on_flagged, rule, flagged, fields)
        return fields

    async def _with_checked_tokens(
        self, operation: Operation, body: JsonBody, caller: Caller, check: "_Check"
    ) -> dict[str, Any]:
        """Check prompts that were sent as token ids. One that is redacted is tokenized again."""
        (request_type,) = operation.bodies
        field = "prompt" if "prompt" in request_type.model_fields else "input"
        if not is_token_ids(body.fields.get(field)):
            return body.fields
        asked: Any = await body.parse(request_type)
        if not (sent := getattr(asked, field, None)):
            return body.fields
        model = await self._catalog.model(asked.model, caller.allowed_models, task=None)
        prompts = []
        for tokens in sent if isinstance(sent[0], list) else [sent]:
            check_token_ids(tokens, model.card, field)
            text = await model.prompter.decode(tokens)
            changed = await offload(len(text) * SEARCH_WEIGHT, check.redact, Text(text, False, field))
            if changed != text:
                tokens = (await model.prompter.text(changed, False, caller.key_name, field)).tolist()
            prompts.append(tokens)
            await asyncio.sleep(0)
        return body.fields | {field: prompts if isinstance(sent[0], list) else prompts[0]}

    async def _flagged(self, rule: Rule, texts: Iterable[Text]) -> list[Text]:
        """Return the texts that the rule's server flags."""
        moderator = rule.moderator
        assert moderator
        passages = [
            (text, readable[start : start + MAX_PASSAGE])
            for text, readable in _readable(texts).items()
            for start in range(0, len(readable), MAX_PASSAGE)
        ]

        async def ask() -> list[bool]:
            matches = []
            for start in range(0, len(passages), TEXTS_PER_CALL):
                page = [passage for _, passage in passages[start : start + TEXTS_PER_CALL]]
                matches += await self.answerer.moderate(moderator, page)
            return matches

        matches, problem = await attempt(rule.name, moderator.timeout, ask())
        if problem and moderator.on_error == "block" and rule.action != "flag":
            raise _blocked(rule.name, None, "could not be checked by")
        return list(
            dict.fromkeys(text for (text, _), match in zip(passages, matches or (), strict=False) if match)
        )

    async def _judge(self, fields: dict[str, Any], texts: Iterable[Text], caller: Caller) -> dict[str, Any]:
        options = parse_part(ModerationOptions, fields["moderation"], "moderation")
        users = parse(UserFields, fields).users
        try:
            result = await self._classifier.judge(
                options.model, list(_readable(texts).values()), users, caller
            )
        except ApiError as error:
            error.param = "moderation.model" if error.param == "model" else "moderation"
            raise
        if result["flagged"] and options.blocks("input"):
            raise invalid(
                "moderation", "The input was blocked by the request's `moderation`.", "content_filter"
            )
        return result


class _Check:
    """One request's pass through the rules."""

    def __init__(self, rule_set: RuleSet, rules: list[Rule]) -> None:
        self._patterns = [*filter(None, (rule_set.patterns_of(rules, flags=one) for one in (True, False)))]
        self.hits: Counter[str] = Counter()
        # These are the conversation's texts as they are now, for the classifiers.
        self.texts: dict[Text, None] = {}

    def redact(self, text: Text) -> str:
        for patterns in self._patterns:
            hits: list[Rule] = []
            redactor = (JsonRedactor if text.is_json else Redactor)(patterns, hits, is_whole=True)
            changed = joined(redactor.feed(text.text)) + joined(redactor.finish())
            if redactor.blocked_by:
                raise _blocked(redactor.blocked_by.name, text.field)
            self.hits.update(rule.name for rule in hits)
            if hits and hits[0].action == "redact":
                text = text._replace(text=changed)
        if text.field in CONVERSATION_FIELDS:
            self.texts[text] = None
        return text.text

    def act_on_flagged(self, rule: Rule, flagged: list[Text], fields: dict[str, Any]) -> dict[str, Any]:
        """Act on the texts that a moderation rule has flagged. JSON and token ids can only be blocked."""
        self.hits[rule.name] += len(flagged)
        if rule.action == "flag":
            return fields
        wanted, replaced = set(flagged if rule.action == "redact" else ()), set()

        def change(text: Text) -> str:
            if text.is_json or text not in wanted:
                return text.text
            replaced.add(text)
            return rule.replacement

        fields = with_changed_texts(fields, change)
        if left := next((text for text in flagged if text not in replaced), None):
            raise _blocked(rule.name, left.field)
        self.texts = {text: None for text in self.texts if text not in replaced}
        return fields


def _readable(texts: Iterable[Text]) -> dict[Text, str]:
    return {text: decoded(text.text) if text.is_json else text.text for text in texts if text.text.strip()}


def _blocked(rule: str, field: str | None, what: str = "was blocked by") -> ApiError:
    GUARD_HITS.labels(rule).inc()
    return invalid(field, f"The input {what} the rule {rule!r}.", "content_filter")
