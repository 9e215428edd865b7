"""What chat and completions share: an answer made of choices, streamed as bare `data:` events."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import orjson

from tailrace_gateway.api.common.errors import event_error, openai_error
from tailrace_gateway.api.common.wire import data_event, encode
from tailrace_gateway.types import Renderer
from tailrace_schemas.api.generation import ChoicesGeneration
from tailrace_schemas.clean import TERMINAL, Event
from tailrace_schemas.results import Head

_DONE = b"data: [DONE]\n\n"


def choices_view(options: ChoicesGeneration, logprobs: bool) -> dict[str, Any]:
    """Only what differs from the defaults."""
    view = {
        "include_usage": options.stream_options and options.stream_options.include_usage,
        "logprobs": logprobs,
        "token_ids": options.return_tokens_as_token_ids,
    }
    return {key: True for key, value in view.items() if value}


def token_logprobs(entries: list[dict[str, Any]], as_ids: bool = False) -> list[dict[str, Any]]:
    """Clean logprobs in the shape of chat and Responses."""

    def shown(entry: dict[str, Any]) -> dict[str, Any]:
        token = f"token_id:{entry['token_id']}" if as_ids else entry["token"]
        return {"token": token, "logprob": entry["logprob"], "bytes": entry["bytes"]}

    return [
        shown(entry) | {"top_logprobs": [shown(top) for top in entry["top_logprobs"]]} for entry in entries
    ]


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
    # A choice's fields in a chunk that adds nothing.
    nothing: ClassVar[dict[str, Any]]

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._include_usage = bool(head.view.get("include_usage"))
        self._token_ids = bool(head.view.get("token_ids"))
        self._start = b'data: %b,"choices":[' % encode(self._envelope(self.chunk_object))[:-1]
        self._end = b'],"usage":null}\n\n' if self._include_usage else b"]}\n\n"
        # Logprobs that wait for their choice's next event.
        self._held: dict[int, list[dict[str, Any]]] = {}
        self._finished: set[int] = set()

    @abstractmethod
    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """The choice's next logprobs, as the API's lists."""

    @abstractmethod
    def _fold(self, choice: int, events: list[Event]) -> dict[str, Any]:
        """What one choice's events add up to, without its logprobs and finish reason."""

    def keep_alive(self) -> bytes:
        """An empty chunk, because some clients lose what follows a comment line."""
        choice = next((index for index in range(self.head.choices) if index not in self._finished), None)
        if choice is None:
            return b""
        fields = {"index": choice, **self.nothing, "logprobs": None, "finish_reason": None}
        return self._start + encode(fields) + self._end

    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        usage = None
        yield b'%b,"choices":[' % encode(self._envelope(self.whole_object))[:-1]
        for index, events in enumerate(choices):
            choice, ending = self._whole_choice(index, events)
            if ending:
                usage = _usage(ending["usage"])
            yield b"," + encode(choice) if index else encode(choice)
        yield b'],"usage":%b}' % encode(usage)

    def _whole_choice(self, index: int, events: Iterable[Event]) -> tuple[dict[str, Any], Any]:
        """With the payload of the stream's last event, if that is among the choice's."""
        said: list[Event] = []
        reason = ending = None
        # The items of each list in `logprobs`. They are encoded as they come, to save memory.
        logprobs: dict[str, list[bytes]] = {field: [] for field in self._logprobs(index, [])}
        for _, kind, payload in events:
            if kind == "logprobs" and payload:
                for field, items in self._logprobs(index, payload).items():
                    logprobs[field].append(encode(items)[1:-1])
            elif kind == "finish":
                reason = payload["reason"]
            elif kind in TERMINAL:
                ending = payload
            else:
                said.append((index, kind, payload))
        choice = {"index": index, **self._fold(index, said), "logprobs": None, "finish_reason": reason}
        if any(logprobs.values()) or self.head.view.get("logprobs"):
            choice["logprobs"] = {
                field: orjson.Fragment(b"[%b]" % b",".join(items)) for field, items in logprobs.items()
            }
        return choice, ending

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {"id": self.head.id, "object": kind, "created": self.head.created, "model": self.head.model}

    def _chunk(self, choice: int, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        held = self._held.pop(choice, None)
        logprobs = self._logprobs(choice, held) if held else None
        body = {"index": choice, **fields, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._start + encode(body) + self._end

    def _render_shared(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == "logprobs":
            self._held.setdefault(choice, []).extend(payload)
        elif kind == "finish":
            self._finished.add(choice)
            return self._chunk(choice, self.nothing, payload["reason"])
        elif kind == "done":
            if not self._include_usage:
                return _DONE
            return b'%b],"usage":%b}\n\n%b' % (self._start, encode(_usage(payload["usage"])), _DONE)
        elif kind == "error":
            return data_event(openai_error(event_error(payload))) + _DONE
        return b""
