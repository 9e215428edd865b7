"""A guards file's rules, compiled, and the stages that they make for a stream."""

from collections.abc import Iterable
from functools import lru_cache

from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.detectors import detector, word
from tailrace_runtime.guards.gitleaks import gitleaks_pattern
from tailrace_runtime.guards.moderation import ModerationRuleStage, RequestedModerationStage
from tailrace_runtime.guards.pattern_stages import FlagStage, RedactStage
from tailrace_runtime.guards.redactor import PatternRules
from tailrace_runtime.matching.matcher import Matcher
from tailrace_runtime.matching.pattern import Pattern
from tailrace_runtime.stages import Stage
from tailrace_runtime.stages.registry import new_stage
from tailrace_schemas.records.guards import REQUESTED, Guarding, GuardRules, Rule, Side

# Each combination of rules that teams and models give has automata of its own.
MAX_COMBINATIONS = 256


class RuleSet:
    def __init__(self, published: GuardRules) -> None:
        """Compile the rules, which may take a second, or raise `UserError`."""
        self.published, self.hash = published, published.content_hash()
        self.rules = {rule.name: rule for rule in published.rules}
        self._patterns = {rule.name: _patterns(rule) for rule in published.rules}
        self._combined = lru_cache(MAX_COMBINATIONS)(self._combine)

    def check(self) -> None:
        """Raise `UserError` now for whatever would otherwise fail a request."""
        for rule in self.rules.values():
            try:
                if rule.stage:
                    new_stage(rule.stage, rule.settings)
            except UserError as error:
                raise UserError(f"The rule {rule.name!r}: {error}") from None
        try:
            self._combine(tuple(self.rules)).matcher.find("")
        except ValueError as error:
            raise UserError(f"The rules cannot be used: {error}.") from None

    def applying(self, side: Side, team: str | None, model: str | None, *other_names: str) -> list[Rule]:
        """Return the rules for a request. If its model is not known, those of all models apply."""
        return [
            rule
            for rule in self.rules.values()
            if side in rule.on
            and (rule.teams is None or team in rule.teams)
            and (rule.models is None or model is None or {model, *other_names}.intersection(rule.models))
        ]

    def for_trial(self) -> GuardRules:
        """Return the output rules, for every team and model, as a command tries them."""
        unscoped = {"teams": None, "models": None}
        return GuardRules(
            rules=[one.model_copy(update=unscoped) for one in self.rules.values() if "output" in one.on]
        )

    def patterns_of(self, rules: Iterable[Rule], *, flags: bool) -> PatternRules | None:
        """Return the patterns of the rules that only flag, or of the others."""
        chosen = (
            rule.name for rule in rules if self._patterns[rule.name] and (rule.action == "flag") == flags
        )
        return self._combined(names) if (names := tuple(chosen)) else None

    def stages(self, guarding: Guarding) -> list[tuple[str, Stage]]:
        """Return new stages for one choice. Patterns come first, so no other stage sees what they hide."""
        rules, is_json = [self.rules[name] for name in guarding.rules], guarding.json_content
        stages: list[tuple[str, Stage]] = []
        if flagging := self.patterns_of(rules, flags=True):
            stages.append(("", FlagStage(flagging, is_json)))
        if hiding := self.patterns_of(rules, flags=False):
            stages.append(("", RedactStage(hiding, is_json)))
        stages += [(rule.name, new_stage(rule.stage, rule.settings)) for rule in rules if rule.stage]
        stages += [(rule.name, ModerationRuleStage(rule, is_json)) for rule in rules if rule.moderator]
        if guarding.moderation:
            stages.append((REQUESTED, RequestedModerationStage(guarding.moderation, is_json)))
        return stages

    def _combine(self, names: tuple[str, ...]) -> PatternRules:
        pairs = [(pattern, self.rules[name]) for name in names for pattern in self._patterns[name]]
        return PatternRules(Matcher([pattern for pattern, _ in pairs]), [rule for _, rule in pairs])


def _patterns(rule: Rule) -> list[Pattern]:
    try:
        if rule.pattern:
            return [Pattern(rule.pattern)]
        if rule.detect and rule.detect != "loop":
            return detector(rule.detect)
        return [*map(word, rule.words or ()), *map(gitleaks_pattern, rule.gitleaks or ())]
    except ValueError as error:
        raise UserError(f"The rule {rule.name!r} has a bad pattern: {error}.") from None


NO_RULES = RuleSet(GuardRules(rules=[]))
