"""Makes a line of a recording out of what the log had, and leaves out what is private."""

from typing import Any

from cachetools import LRUCache

from tailrace.analytics.output import print_stderr
from tailrace.recordings.format import FORMAT, VERSION, Recording
from tailrace.recordings.gather import Gathered
from tailrace_pipeline.text import Vocabulary
from tailrace_pipeline.worker.published import vocabulary_of
from tailrace_runtime.encoding.records import BadRecord, encode, validate
from tailrace_runtime.kafka.cluster import Cluster
from tailrace_runtime.kafka.scanning import with_kafka_timeout
from tailrace_runtime.kafka.topics import Topic
from tailrace_runtime.models.cards import fetch_card
from tailrace_runtime.models.jobs import read_request
from tailrace_schemas.records.guards import GuardRules
from tailrace_schemas.records.job import unpack_tokens
from tailrace_schemas.records.model_card import ModelCard
from tailrace_schemas.records.tokens import Opened, PromptLogprobs

MAX_VOCABULARIES = 16
_IDENTITIES = (
    "key_name",
    "user",
    "other_users",
    "earlier_users",
    "x_request_id",
    "traceparent",
    "batch_id",
    "custom_id",
    "response_id",
)
# A replay waits in no queue.
_QUEUE_FIELDS = ("queued", "timeout_s", "renewed", "weight")
# A replay has no gateway, and is meant to run through other parsers too.
_LIVE_STREAM_FIELDS = ("confirms_delivery", "parser_fingerprint", "keeps_version", "mirror_of", "calls_salt")
# Among the text fields that Responses echoes, these hold the API's keywords and no client text.
_HARMLESS_ECHOES = ("truncation", "service_tier", "reasoning", "tool_choice")


class Unrecordable(Exception):
    """A stream cannot be recorded. The message completes a sentence that begins with the stream's id."""


class Recorder:
    def __init__(self, cluster: Cluster, *, prompts: bool, identities: bool) -> None:
        self._cluster, self._prompts, self._identities = cluster, prompts, identities
        self._vocabularies: dict[str, Vocabulary | None] = {}
        self._rules: LRUCache[str, GuardRules | None] = LRUCache(MAX_VOCABULARIES)

    async def line(self, gathered: Gathered) -> bytes:
        _check_whole(gathered)
        fields = gathered.opened[0]
        opened = validate(Opened, fields)
        vocabulary = await self._vocabulary(opened.model_hash)
        start = gathered.start
        hidden = ("view", *_QUEUE_FIELDS, *_LIVE_STREAM_FIELDS, *(() if self._identities else _IDENTITIES))
        line = {
            "format": FORMAT,
            "v": VERSION,
            "opened": {name: value for name, value in fields.items() if name not in hidden},
            "view": self._view(start.head.view if start else opened.view),
            "resumable": bool(start and start.resumable),
            "request": await self._request(opened, vocabulary) if self._prompts else None,
            "vocabulary": vocabulary.subset([]),
            "entries": gathered.entries,
            "events": gathered.events,
        }
        if opened.guarding and opened.rules_hash:
            line["guards"] = await self._guards(opened.rules_hash, opened.guarding.rules)
        if not self._prompts:
            # Prompt logprobs would reveal the prompt.
            line["entries"] = [one for one in gathered.entries if not _is_prompt_logprobs(one)]
            line["events"] = [
                (choice, kind, payload) for choice, kind, payload in gathered.events if kind != "prompt"
            ]
        try:
            line["vocabulary"] = vocabulary.subset(_token_ids(validate(Recording, line)))
        except BadRecord as error:
            raise Unrecordable(f"is damaged in the log ({error})") from None
        return encode(line) + b"\n"

    def _view(self, view: dict[str, Any]) -> dict[str, Any]:
        """Drop a view's private parts: prompts, and the instructions, tools and identities that it echoes."""
        view = dict(view)
        if not self._prompts:
            view.pop("prompts", None)
            view.pop("documents", None)
        echo = view.pop("echo", None)
        if isinstance(echo, dict):
            view["echo"] = {name: value for name, value in echo.items() if self._may_echo(name, value)}
        elif echo and self._prompts:
            view["echo"] = echo
        return view

    def _may_echo(self, name: str, value: Any) -> bool:
        if name in ("metadata", "user", "safety_identifier", "prompt_cache_key", "previous_response_id"):
            return self._identities
        return self._prompts or name in _HARMLESS_ECHOES or isinstance(value, int | float)

    async def _vocabulary(self, model_hash: str) -> Vocabulary:
        if model_hash not in self._vocabularies:
            if len(self._vocabularies) >= MAX_VOCABULARIES:
                del self._vocabularies[next(iter(self._vocabularies))]
            card = await with_kafka_timeout(self._cluster, fetch_card(self._cluster, model_hash, ModelCard))
            self._vocabularies[model_hash] = vocabulary_of(card) if card else None
        if (vocabulary := self._vocabularies[model_hash]) is None:
            raise Unrecordable("is of a model whose tokenizer is not on the models topic")
        return vocabulary

    async def _guards(self, rules_hash: str, names: list[str]) -> dict[str, Any]:
        """Return the stream's own rules, without the teams that share them."""
        if rules_hash not in self._rules:
            fetching = fetch_card(self._cluster, rules_hash, GuardRules)
            self._rules[rules_hash] = await with_kafka_timeout(self._cluster, fetching)
        if (published := self._rules[rules_hash]) is None:
            raise Unrecordable("has guards that are not on the models topic")
        own = (rule for rule in published.rules if rule.name in names)
        return {
            "rules": [rule.model_dump(exclude={"teams", "models"}, exclude_defaults=True) for rule in own]
        }

    async def _request(self, opened: Opened, vocabulary: Vocabulary) -> dict[str, Any] | None:
        request = None
        if opened.request and 0 <= opened.request.lane < self._cluster.partitions(Topic.REQUESTS):
            request = await with_kafka_timeout(
                self._cluster, read_request(self._cluster, opened.request, opened.id)
            )
        if request is None:
            print_stderr(f"{opened.id} is saved without its prompt, which is not in the log.")
            return None
        prompts = (b"".join(map(vocabulary.token_bytes, unpack_tokens(ids))) for ids in request.job.prompts)
        return {
            "prompts": [prompt.decode(errors="replace") for prompt in prompts],
            "job": request.job.model_dump(exclude={"cache_salt"}),
        }


def _is_prompt_logprobs(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("type") == "prompt_logprobs"


def _check_whole(gathered: Gathered) -> None:
    cursor = gathered.cursor
    if (cursor.last and not gathered.opened) or (cursor.gap and not cursor.last):
        raise Unrecordable("is only partly in the log, as when retention has removed its start")
    if not cursor.last:
        raise Unrecordable(
            "has not ended yet" if cursor.next else "is not in the log: it has expired, or has not begun"
        )


def _token_ids(recording: Recording) -> set[int]:
    """Return the ids that a replay decodes. These include stop tokens, whose text the machine reads."""
    ids = set(recording.opened.parsing.stop_token_ids)
    for entry in recording.entries:
        if isinstance(entry, tuple):
            *_, tokens, logprobs = entry
            ids.update(tokens, (token for _, likeliest in logprobs or () for token, _ in likeliest))
        elif entry.type == "prompt_logprobs":
            prompt = validate(PromptLogprobs, {**entry.model_dump(), "id": recording.opened.id})
            ids.update([prompt.first_token], (token for row in prompt.rows for token, _, _ in row))
    return ids
