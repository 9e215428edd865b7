"""The rules of a guards file, as they are published on `models`, and those of them that a stream runs."""

import hashlib
from typing import Any, Literal, TypeAlias

import orjson
from pydantic import Field

from tailrace_schemas.base import Model, Record

Action: TypeAlias = Literal["redact", "block", "flag"]
Side: TypeAlias = Literal["input", "output"]
Detector: TypeAlias = Literal["card", "email", "iban", "ssn", "ip", "secret", "loop"]
# The check that a request asks for with its `moderation` field has this name, which no rule can have.
REQUESTED = "(request)"


class Repetition(Model):
    """A choice ends once its last tokens are `min_count` copies of a pattern, as in vLLM."""

    min_pattern_size: int
    max_pattern_size: int
    min_count: int


class GitleaksRule(Model):
    id: str
    regex: str
    secret_group: int | None = None
    entropy: float | None = None
    keywords: list[str] = Field(default=[])


class Moderator(Model):
    """A server with OpenAI's moderation API, and what counts as a match."""

    url: str
    model: str | None = None
    api_key_env: str | None = Field(default=None, description="The variable that holds the key.")
    categories: list[str] = Field(default=[], description="Empty means all.")
    threshold: float | None = Field(default=None, description="Null leaves the decision to the server.")
    timeout: float
    on_error: Literal["block", "pass"]


class Rule(Model):
    """Exactly one of `detect`, `pattern`, `words`, `gitleaks`, `moderator` and `stage` is set."""

    name: str
    action: Action
    replacement: str
    on: list[Side]
    teams: list[str] | None = None
    models: list[str] | None = None
    detect: Detector | None = None
    repetition: Repetition | None = Field(default=None, description="The settings of the detector `loop`.")
    pattern: str | None = None
    words: list[str] | None = None
    gitleaks: list[GitleaksRule] | None = None
    moderator: Moderator | None = None
    stage: str | None = None
    settings: dict[str, Any] = Field(default={}, description="The settings of `stage`.")


class GuardRules(Record):
    rules: list[Rule]

    def content_hash(self) -> str:
        fields = orjson.dumps(self.model_dump(exclude_defaults=True), option=orjson.OPT_SORT_KEYS)
        return f"guards-{hashlib.sha256(fields).hexdigest()[:32]}"


class RequestedModeration(Model):
    model: str = Field(description="A classifier of this cluster.")
    blocks: bool


class Guarding(Model):
    """What stands between a stream's parsers and its events."""

    rules_hash: str | None = Field(default=None, description="The key of the rules on `models`.")
    rules: list[str] = Field(default=[], description="The names of the rules that apply to the output.")
    changes_text: bool = Field(
        default=False, description="The raw tokens may hold what the client must not see."
    )
    json_content: bool = Field(default=False, description="The content is constrained to be JSON.")
    input_hits: dict[str, int] = Field(default={}, description="The matches in the input, by rule.")
    repetition: Repetition | None = Field(
        default=None, description="The request's own; it replaces a rule's."
    )
    moderation: RequestedModeration | None = None

    @property
    def acts_on_output(self) -> bool:
        return bool(self.rules or self.moderation or self.repetition)
