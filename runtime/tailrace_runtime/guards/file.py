"""Reads a guards file. Each table is a rule, and a mistake is reported with that rule's name."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from tailrace_runtime.encoding.text import read_toml
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.gitleaks import read_gitleaks
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_schemas.api.generation import RepetitionDetection
from tailrace_schemas.records.guards import Action, Detector, GuardRules, Moderator, Repetition, Rule, Side

MAX_RULES = 256
MAX_WORDS = 10_000
MAX_NAME_LENGTH = 64

T = TypeVar("T")
# The file's own keywords may be in any letter case, and a single value may stand for a list.
Keyword: TypeAlias = Annotated[
    T, BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
]
Some: TypeAlias = Annotated[
    list[T], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
]
Text: TypeAlias = Annotated[str, Field(pattern=r"\S", max_length=4096)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    teams: Some[Text] | None = None
    models: Some[Text] | None = None
    on: Some[Keyword[Side]] = ["output"]

    def fields(self, folder: Path) -> dict[str, Any]:
        """Return the fields of the `Rule`. Paths are relative to the folder."""
        return dict(self)


class _TextTable(_Table):
    action: Keyword[Action] = "redact"
    replacement: Annotated[str, Field(max_length=256)] | None = None


class _DetectTable(_TextTable):
    detect: Keyword[Detector]


class _PatternTable(_TextTable):
    pattern: Annotated[str, Field(min_length=1, max_length=1 << 16)]


class _WordsTable(_TextTable):
    words: Annotated[Some[Annotated[Text, Field(max_length=256)]], Field(max_length=MAX_WORDS)]


class _GitleaksTable(_TextTable):
    gitleaks: Text

    def fields(self, folder: Path) -> dict[str, Any]:
        return dict(self) | {"gitleaks": read_gitleaks(folder / self.gitleaks)}


class _ModerationTable(_TextTable):
    action: Keyword[Action] = "block"
    moderation_url: Annotated[str, Field(pattern=r"^(?i)https?://[^/\s]+(/\S*)?$")]
    model: Text | None = None
    api_key_env: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    categories: Some[Text] = []
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    timeout: Annotated[float, Field(gt=0, le=600)] = 10
    on_error: Keyword[Literal["block", "pass"]] = "block"

    @model_validator(mode="after")
    def _has_no_password(self) -> Self:
        if "@" in self.moderation_url.split("/")[2]:
            raise ValueError("moderation_url is published to Kafka, so give its secret through api_key_env")
        return self

    def fields(self, folder: Path) -> dict[str, Any]:
        return dict(self) | {"moderator": Moderator(url=self.moderation_url, **self.model_dump())}


class _OutputTable(_Table):
    on: Some[Keyword[Literal["output"]]] = ["output"]  # type: ignore[assignment]


class _LoopTable(_OutputTable):
    detect: Keyword[Literal["loop"]]
    action: Keyword[Literal["block"]] = "block"
    # Several copies of a shorter pattern are a pattern too, so it is found later. A row of zeros passes.
    min_pattern_size: int = 12
    max_pattern_size: int = 128
    min_count: int = 8

    def fields(self, folder: Path) -> dict[str, Any]:
        checked = RepetitionDetection.model_validate(self.model_dump())
        return dict(self) | {"repetition": Repetition(**checked.model_dump())}


class _StageTable(_OutputTable):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    stage: Text

    def fields(self, folder: Path) -> dict[str, Any]:
        scope = self.model_dump(include={"teams", "models", "on", "stage"})
        return scope | {"action": "flag", "settings": self.model_extra}


# A stage comes first, since its settings may have any name.
_TABLES: dict[str, type[_Table]] = {
    "stage": _StageTable,
    "detect": _DetectTable,
    "pattern": _PatternTable,
    "words": _WordsTable,
    "gitleaks": _GitleaksTable,
    "moderation_url": _ModerationTable,
}


def read_guards(path: Path, files_read: list[Path] | None = None) -> RuleSet:
    """Read and compile the rules, or raise `UserError`. The gitleaks files are added to `files_read`."""
    tables = read_toml(path)
    if len(tables) > MAX_RULES:
        raise UserError(f"{path} has {len(tables)} rules, and may have {MAX_RULES}.")
    if files_read is not None:
        named = (table.get("gitleaks") for table in tables.values() if isinstance(table, dict))
        files_read += [path.parent / name for name in named if isinstance(name, str)]
    try:
        rules = RuleSet(GuardRules(rules=[_rule(name, table, path.parent) for name, table in tables.items()]))
        rules.check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return rules


def _rule(name: str, table: Any, folder: Path) -> Rule:
    try:
        if not (name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH) or name.startswith("("):
            raise UserError(f"A name has 1 to {MAX_NAME_LENGTH} printable characters, and no ( at its start.")
        fields = _table_type(table).model_validate(table).fields(folder)
    except ValidationError as error:
        problem = error.errors()[0]
        field = "".join(f"{part}: " for part in problem["loc"][:1])
        raise UserError(
            f"The rule {name!r}: {field}{problem['msg'].removeprefix('Value error, ')}."
        ) from None
    except UserError as error:
        raise UserError(f"The rule {name!r}: {error}") from None
    replacement = fields.pop("replacement", None)
    return Rule(name=name, replacement=f"[{name}]" if replacement is None else replacement, **fields)


def _table_type(table: Any) -> type[_Table]:
    kinds = [kind for kind in _TABLES if kind in table] if isinstance(table, dict) else []
    if not kinds or (len(kinds) > 1 and kinds[0] != "stage"):
        raise UserError(f"It must be a table with exactly one of {', '.join(_TABLES)}.")
    is_loop = kinds == ["detect"] and str(table["detect"]).lower() == "loop"
    return _LoopTable if is_loop else _TABLES[kinds[0]]
