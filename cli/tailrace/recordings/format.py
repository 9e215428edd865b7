"""The format of a recording's line: one stream, with everything needed to play it."""

import struct
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from tailrace_pipeline.text.vocabulary import MAX_TOKEN_ID
from tailrace_schemas.base import Model
from tailrace_schemas.records import clean
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.ids import stream_address
from tailrace_schemas.records.job import Job, unpack_floats
from tailrace_schemas.records.results import Head
from tailrace_schemas.records.tokens import Opened, TokenLogprobs

FORMAT = "tailrace.recording"
VERSION = 1
# The payload of each kind of clean event.
PAYLOADS: dict[str, Any] = {
    "start": clean.Started | None,
    "prompt": list[clean.PromptToken],
    **dict.fromkeys(("text", "reasoning", "arguments", "pooled"), str),
    "call": clean.Call,
    "logprobs": list[clean.Logprob],
    "tokens": list[clean.Token],
    "jail": clean.Jail,
    "guard": clean.GuardHit,
    "moderation": dict[str, Any],
    "finish": clean.Finish,
    "done": clean.Done,
    "error": clean.Aborted,
    "open": None,
    "absent": None,
    "ask": clean.ModerationAsk,
}
_CHECKS = {kind: TypeAdapter(payload) for kind, payload in PAYLOADS.items() if kind != "jail"}

Millis: TypeAlias = Annotated[float, Field(ge=0, lt=1 << 44)]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=MAX_TOKEN_ID)]
# Time, attempt, choice, position of the first token, token ids, and their logprobs if asked for.
Tokens: TypeAlias = tuple[Millis, Count, Count, Count, list[Count], list[TokenLogprobs] | None]


class RecordedEntry(Model, extra="allow"):
    """An entry of the `tokens` topic, without the stream's id."""

    type: str
    t: Millis


Entry: TypeAlias = Annotated[
    Annotated[Tokens, Tag("tokens")] | Annotated[RecordedEntry, Tag("entry")],
    Discriminator(lambda value: "tokens" if isinstance(value, list | tuple) else "entry"),
]


class Subset(Model):
    """The part of the tokenizer that decodes this stream's tokens."""

    v: Literal[1]
    decoder: dict[str, Any] | None = Field(description="The `decoder` object of tokenizer.json.")
    pieces: dict[TokenId, str] = Field(description="Each token's spelling in the vocabulary, by token id.")
    special: list[int]
    eos: list[int]


class Request(Model):
    prompts: list[str] = Field(description="The text of each prompt, after the chat template.")
    job: Job


class Recording(Model):
    """One stream. Adding a field keeps the version."""

    format: Literal["tailrace.recording"]
    v: Literal[1]
    opened: Opened
    view: dict[str, Any] = Field(default={}, description="The API's own options and echoed fields.")
    resumable: bool = Field(default=False, description="Whether the stream's SSE events had `id:` lines.")
    request: Request | None = Field(default=None, description="The request, if recorded with `--prompts`.")
    vocabulary: Subset
    guards: GuardRules | None = Field(default=None, description="The rules that `opened.guarding` names.")
    entries: list[Entry] = Field(
        description="The stream's `tokens` entries after `opened`, with repeats and stale attempts. "
        "A list holds tokens: time, attempt, choice, position of the first token, token ids, logprobs."
    )
    events: list[clean.Event] = Field(
        min_length=1, description="What the client was sent: choice, kind and payload of each clean event."
    )

    @model_validator(mode="after")
    def _playable(self) -> Self:
        if not stream_address(self.opened.id):
            raise ValueError("opened.id is not the id of a stream")
        if not 0 <= self.opened.t < 1 << 44:
            raise ValueError("opened.t is not a time")
        recorded_rules = {rule.name for rule in self.guards.rules} if self.guards else set()
        if self.opened.guarding and not recorded_rules.issuperset(self.opened.guarding.rules):
            raise ValueError("guards lacks a rule that opened.guarding names")
        for index, (choice, kind, payload) in enumerate(self.events):
            try:
                if kind in _CHECKS:
                    # JSON has no tuples, which a strict check of a prompt would demand.
                    _CHECKS[kind].validate_python(payload, strict=None if kind == "prompt" else True)
                if kind == "pooled":
                    unpack_floats(payload)
                if not 0 <= choice < self.opened.choices:
                    raise ValueError
            except (ValueError, struct.error):
                raise ValueError(f"events.{index} is not a {kind} event of this stream") from None
        return self

    def head(self, api: str | None = None) -> Head:
        """Return the renderer's head. An API other than the client's own gets its default options."""
        opened = self.opened
        return Head(
            id=opened.id,
            api=api or opened.api,
            model=opened.model,
            created=int(opened.t / 1000),
            prompt_tokens=opened.prompt_tokens,
            choices=opened.choices,
            view=self.view if api in (None, opened.api) else {},
        )

    def lane_entries(self) -> Iterator[dict[str, Any]]:
        """Yield the entries in the form that they have on the `tokens` topic."""
        for entry in self.entries:
            if isinstance(entry, RecordedEntry):
                yield {**entry.model_dump(), "id": self.opened.id}
            else:
                t, *step, logprobs = entry
                row = [self.opened.id, *step] if logprobs is None else [self.opened.id, *step, logprobs]
                yield {"type": "step", "t": t, "engine": None, "rows": [row]}
