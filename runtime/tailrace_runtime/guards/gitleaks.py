"""Reads the rules of a gitleaks configuration, and turns them into patterns."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tailrace_runtime.encoding.text import read_toml
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.detectors import entropy
from tailrace_runtime.matching import syntax
from tailrace_runtime.matching.pattern import CONTEXT, Pattern, parse_checked
from tailrace_schemas.records.guards import GitleaksRule

# Most rules begin with this, so that a report shows a variable's whole name. It never changes the secret, and
# would keep every rule busy on every word.
_NAME_PREFIX = re.compile(r"\A(\(\?i[):])?\[\\w\.-\]\{0,50\}\?")


def read_gitleaks(path: Path) -> list[GitleaksRule]:
    config = read_toml(path)
    if config.get("extend"):
        raise UserError(f"{path} has [extend], which is not followed. Give each file a rule of its own.")
    rules: Any = config.get("rules")
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise UserError(f"{path} has no [[rules]].")
    # A rule without a regex looks only at the names of files.
    if not (found := [_rule(path, rule) for rule in rules if "regex" in rule]):
        raise UserError(f"{path} has no rule with a regex.")
    return found


def _rule(path: Path, fields: dict[str, Any]) -> GitleaksRule:
    # gitleaks reads its keys in any letter case.
    fields = {name.lower().replace("secretgroup", "secret_group"): value for name, value in fields.items()}
    try:
        return GitleaksRule.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {fields.get('id')}: {problem['loc'][0]}: {problem['msg']}.") from None


def gitleaks_pattern(rule: GitleaksRule) -> Pattern:
    try:
        tree = parse_checked(rule.regex)
        source, keywords = rule.regex, [keyword.lower() for keyword in rule.keywords]
        while (
            isinstance(tree, syntax.Sequence) and syntax.always_captures(tree) and _NAME_PREFIX.match(source)
        ):
            source = _NAME_PREFIX.sub(r"\1", source)
        # A check sees only so far back. A regex that reaches further, and spells a keyword, has found it.
        reaches_far = syntax.always_captures(tree) and syntax.longest_context(tree) > CONTEXT
        needed = [] if reaches_far and any(keyword in source.lower() for keyword in keywords) else keywords
        return Pattern(source, rule.secret_group or None, partial(_is_secret, needed, rule.entropy), keywords)
    except ValueError as error:
        raise ValueError(f"{rule.id}: {error}") from None


def _is_secret(
    keywords: list[str], least_entropy: float | None, before: str, secret: str, after: str
) -> bool:
    nearby = (before + secret + after).lower()
    has_keyword = not keywords or any(keyword in nearby for keyword in keywords)
    return has_keyword and (not least_entropy or entropy(secret) > least_entropy)
