"""Rendering shared by chat and completions, whose answers are choices streamed as bare `data:` events."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import orjson

from tailrace_gateway.api.common.errors import event_error, invalid, openai_error
from tailrace_gateway.api.common.moderation import moderation_field
from tailrace_gateway.api.common.wire import data_event, encode, without_line_breaks
from tailrace_gateway.types import GenerationRequest, Renderer
from tailrace_schemas.api.generation import ChoicesGeneration, StreamOptions
from tailrace_schemas.records.clean import TERMINAL, Event, PromptToken
from tailrace_schemas.records.job import pack_tokens, unpack_tokens
from tailrace_schemas.records.results import Head

_DONE = b"data: [DONE]\n\n"
# Each prompt is repeated `n` times, so a small request could otherwise ask for gigabytes.
MAX_ECHOED_TOKENS = 4 << 20
# The kinds of clean event that list tokens.
LISTS = ("logprobs", "tokens")


def apply_choice_options(generation: GenerationRequest, options: ChoicesGeneration) -> None:
    """Set `n`, and the view that the renderer reads. The view holds only options that are not the default."""
    generation.n = options.n or 1
    streaming = options.stream_options or StreamOptions()
    counts_tokens = generation.stream and streaming.include_usage and streaming.continuous_usage_stats
    switches = {
        "include_usage": streaming.include_usage,
        "continuous_usage": counts_tokens,
        "logprobs": generation.sampling.logprobs is not None,
        "token_ids": options.return_tokens_as_token_ids,
        "return_token_ids": options.return_token_ids,
    }
    generation.view = {key: True for key, value in switches.items() if value}
    generation.lists_tokens = bool(counts_tokens or options.return_token_ids)
    if options.return_token_ids:
        if generation.api == "completions" and generation.echoed_tokens > MAX_ECHOED_TOKENS:
            message = f"`return_token_ids` would repeat more than {MAX_ECHOED_TOKENS} tokens of prompt."
            raise invalid("return_token_ids", message)
        generation.view["prompts"] = [pack_tokens(prompt) for prompt in generation.prompts]


def token_logprobs(entries: list[dict[str, Any]], as_ids: bool = False) -> list[dict[str, Any]]:
    """Convert the logprobs of clean events to the format of the chat and Responses APIs."""

    def shown(entry: dict[str, Any]) -> dict[str, Any]:
        token = f"token_id:{entry['token_id']}" if as_ids else entry["token"]
        return {"token": token, "logprob": entry["logprob"], "bytes": entry["bytes"]}

    return [
        shown(entry) | {"top_logprobs": [shown(top) for top in entry["top_logprobs"]]} for entry in entries
    ]


def _ranked(row: PromptToken) -> dict[str, Any]:
    return {
        str(token): {"logprob": logprob, "rank": rank, "decoded_token": text}
        for token, text, logprob, rank in row
    }


def _usage(usage: dict[str, int]) -> dict[str, Any]:
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": usage["reasoning_tokens"]},
    }


class ChoicesRenderer(Renderer):
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]
    # A choice has these fields in a chunk with no content.
    nothing: ClassVar[dict[str, Any]]
    # A text chunk is its choice's `_before_text`, then the text as JSON, then `_after`.
    _before_text: list[bytes]
    _after: bytes

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._include_usage = bool(head.view.get("include_usage"))
        self._token_ids = bool(head.view.get("token_ids"))
        self._returns_ids = bool(head.view.get("return_token_ids"))
        self._counts_tokens = bool(head.view.get("continuous_usage"))
        # Chunks with token ids or running usage cannot be built from the pre-encoded bytes.
        self._is_detailed = self._returns_ids or self._counts_tokens
        self._tokens_so_far: Counter[int] = Counter()
        self._prompt_tokens = head.prompt_tokens
        self._fingerprint: dict[str, str] = {}
        self._prepare_chunks()
        self._end = b'],"usage":null}\n\n' if self._include_usage else b"]}\n\n"
        # These tokens, perhaps with logprobs, are sent with their choice's next chunk.
        self._held: dict[int, list[dict[str, Any]]] = {}
        self._finished: set[int] = set()
        self._moderated: dict[int, dict[str, Any]] = {}

    def _prepare_chunks(self) -> None:
        """Encode the prefix that all chunks share. Subclasses also set `_before_text`."""
        envelope = self._envelope(self.chunk_object) | self._fingerprint
        self._start = b'data: %b,"choices":[' % encode(envelope)[:-1]

    def _take_start(self, started: dict[str, Any] | None) -> None:
        started = started or {}
        version = started.get("model_version")
        self._fingerprint = {"system_fingerprint": version} if version else {}
        self._prompt_tokens = started.get("prompt_tokens", self._prompt_tokens)
        self._prepare_chunks()

    @abstractmethod
    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Convert the choice's next logprobs to the API's lists."""

    @abstractmethod
    def _fold(self, choice: int, events: list[Event]) -> dict[str, Any]:
        """Combine one choice's events into its fields, except for logprobs and the finish reason."""

    def render_all(self, events: Sequence[Event]) -> bytes:
        """Take a fast path for text-only frames. This runs for every frame, and most have only text."""
        if self._held or self._is_detailed:
            return super().render_all(events)
        pieces: list[bytes] = []
        for choice, kind, text in events:
            if kind != "text":
                return super().render_all(events)
            pieces += self._before_text[choice], orjson.dumps(text), self._after
        return without_line_breaks(b"".join(pieces))

    def keep_alive(self) -> bytes:
        """Return an empty chunk, because some clients lose whatever follows an SSE comment line."""
        choice = next((index for index in range(self.head.choices) if index not in self._finished), None)
        if choice is None:
            return b""
        fields = {"index": choice, **self.nothing, "logprobs": None, "finish_reason": None}
        return self._start + encode(fields) + self._chunk_end(choice)

    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        usage = None
        opening = self._envelope(self.whole_object) | self._about_all_choices(choices[0])
        yield b'%b,"choices":[' % encode(opening)[:-1]
        for index, events in enumerate(choices):
            choice, ending = self._whole_choice(index, events)
            if ending:
                usage = _usage(ending["usage"])
            yield b"," + encode(choice) if index else encode(choice)
        yield b"],%b" % encode(self._fingerprint | {"usage": usage} | self._moderation())[1:]

    def _whole_choice(self, index: int, events: Iterable[Event]) -> tuple[dict[str, Any], Any]:
        """Return the choice, and the payload of the stream's terminal event if it is among these events."""
        content: list[Event] = []
        token_ids: list[int] = []
        reason = ending = None
        # The items of each `logprobs` list are encoded as they arrive, to save memory.
        logprobs: dict[str, list[bytes]] = {field: [] for field in self._logprobs(index, [])}

        def add(lists: dict[str, list[Any]]) -> None:
            for field, items in lists.items():
                logprobs[field].append(encode(items)[1:-1])

        for _, kind, payload in events:
            if kind in LISTS:
                if self._returns_ids:
                    token_ids += [entry["token_id"] for entry in payload]
                if kind == "logprobs" and payload:
                    add(self._logprobs(index, payload))
            elif kind == "start":
                self._take_start(payload)
            elif kind == "prompt":
                add(self._echoed_logprobs(index, payload))
                content.append((index, kind, payload))
            elif kind == "finish":
                reason = self._finish_reason(payload["reason"])
            elif kind == "moderation":
                self._moderated[index] = payload
            elif kind in TERMINAL:
                ending = payload
            else:
                content.append((index, kind, payload))
        choice = {"index": index, **self._fold(index, content), "logprobs": None, "finish_reason": reason}
        if any(logprobs.values()) or self.head.view.get("logprobs"):
            choice["logprobs"] = {
                field: orjson.Fragment(b"[%b]" % b",".join(items)) for field, items in logprobs.items()
            }
        if self._returns_ids:
            choice["token_ids"] = token_ids
        return choice, ending

    def _about_all_choices(self, first_choice: Iterable[Event]) -> dict[str, Any]:
        """Return extra top-level fields for a non-streamed answer."""
        return {}

    def _echoed_logprobs(self, choice: int, tokens: list[PromptToken]) -> dict[str, list[Any]]:
        """Return the prompt's logprobs, if this API puts them before those of the output."""
        return {}

    def _finish_reason(self, reason: str) -> str:
        return reason

    def _prompt_ids(self, choice: int) -> dict[str, list[int]]:
        """Return the choice's `prompt_token_ids` field, if requested. A recording may lack the prompts."""
        if not (prompts := self.head.view.get("prompts")):
            return {}
        packed = prompts[choice * len(prompts) // self.head.choices]
        return {"prompt_token_ids": unpack_tokens(packed).tolist()}

    def _prompt_logprobs(self, events: Iterable[Event]) -> dict[str, Any]:
        """Return vLLM's `prompt_logprobs` field, if requested."""
        if not self.head.view.get("prompt_logprobs"):
            return {}
        tokens = next((payload for _, kind, payload in events if kind == "prompt"), None)
        return {"prompt_logprobs": tokens and [None, *map(_ranked, tokens[1:])]}

    def _moderation(self) -> dict[str, Any]:
        by_choice = [result for _, result in sorted(self._moderated.items())]
        return moderation_field(self.head.view, by_choice, as_lists=True)

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {"id": self.head.id, "object": kind, "created": self.head.created, "model": self.head.model}

    def _chunk(self, choice: int, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        held = self._held.pop(choice, [])
        logprobs = self._logprobs(choice, held) if held and "logprob" in held[0] else None
        body = {"index": choice, **fields, "logprobs": logprobs, "finish_reason": finish_reason}
        if self._returns_ids:
            body["token_ids"] = [entry["token_id"] for entry in held]
        return self._start + encode(body) + self._chunk_end(choice)

    def _chunk_end(self, choice: int) -> bytes:
        if not self._counts_tokens:
            return self._end
        prompt, written = self._prompt_tokens, self._tokens_so_far[choice]
        usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return b'],"usage":%b}\n\n' % encode(usage)

    def _render_shared(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind in LISTS:
            self._held.setdefault(choice, []).extend(payload)
            self._tokens_so_far[choice] += len(payload)
        elif kind == "start":
            self._take_start(payload)
        elif kind == "moderation":
            self._moderated[choice] = payload
        elif kind == "finish":
            self._finished.add(choice)
            # Guards leave some tokens out of the lists.
            self._tokens_so_far[choice] = payload["tokens"]
            return self._chunk(choice, self.nothing, self._finish_reason(payload["reason"]))
        elif kind == "done":
            usage = {"usage": _usage(payload["usage"])} if self._include_usage else {}
            last_chunks = (fields for fields in (self._moderation(), usage) if fields)
            return (
                b"".join(b"%b],%b\n\n" % (self._start, encode(fields)[1:]) for fields in last_chunks) + _DONE
            )
        elif kind == "error":
            return data_event(openai_error(event_error(payload), self.head.id)) + _DONE
        return b""
