"""Renders clean events as a text completion."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from tailrace_gateway.api.common.choices import ChoicesRenderer, token_logprobs
from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.api.completions.offsets import REPLACEMENT, TextOffsets
from tailrace_schemas.records.clean import Event, PromptToken
from tailrace_schemas.records.results import Head


class CompletionsRenderer(ChoicesRenderer):
    chunk_object = whole_object = "text_completion"
    nothing: ClassVar[dict[str, Any]] = {"text": ""}

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._after = b',"logprobs":null,"finish_reason":null}' + self._end
        self._offsets: dict[int, TextOffsets] = {}
        # The first logprobs event sets this flag. From then on, all text must be added to the offsets.
        self._wants_offsets = False

    def _prepare_chunks(self) -> None:
        super()._prepare_chunks()
        choices = range(self.head.choices)
        self._before_text = [b'%b{"index":%d,"text":' % (self._start, index) for index in choices]

    def opening(self) -> bytes:
        if self.head.view.get("echo_logprobs"):
            return b""
        chunks = []
        for choice in range(self.head.choices):
            echo, prompt_ids = self._echo(choice), self._prompt_ids(choice)
            if echo or prompt_ids:
                chunks.append(self._chunk(choice, {"text": echo, **prompt_ids}))
        return b"".join(chunks)

    def render(self, choice: int, kind: str, payload: Any) -> bytes:
        if kind == "prompt":
            fields: dict[str, Any] = {"index": choice, "text": self._echo(choice), **self._prompt_ids(choice)}
            fields |= {"logprobs": self._echoed_logprobs(choice, payload), "finish_reason": None}
            return self._start + encode(fields) + self._chunk_end(choice)
        if kind == "logprobs":
            self._wants_offsets = self._is_detailed = True
        if kind != "text":
            return self._render_shared(choice, kind, payload)
        if self._held or self._is_detailed:
            if self._wants_offsets:
                self._offsets_of(choice).add_text(payload)
            return self._chunk(choice, {"text": payload})
        return b"%b%b%b" % (self._before_text[choice], encode(payload), self._after)

    def _echo(self, choice: int) -> str:
        prompts: list[str] = self.head.view.get("echo", [])
        return prompts[choice * len(prompts) // self.head.choices] if prompts else ""

    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return self._lists(entries, self._offsets_of(choice))

    def _offsets_of(self, choice: int) -> TextOffsets:
        if choice not in self._offsets:
            self._offsets[choice] = TextOffsets(len(self._echo(choice)), has_gaps="guarded" in self.head.view)
        return self._offsets[choice]

    def _lists(self, entries: list[dict[str, Any]], offsets: TextOffsets) -> dict[str, Any]:
        shown = token_logprobs(entries, self._token_ids)
        return {
            "tokens": [entry["token"] for entry in shown],
            "token_logprobs": [entry["logprob"] for entry in shown],
            # As in OpenAI's API, the top logprobs always include the sampled token.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in shown
            ],
            "text_offset": [offsets.add_token(_written(entry)) for entry in entries],
        }

    def _echoed_logprobs(self, choice: int, tokens: list[PromptToken]) -> dict[str, list[Any]]:
        if not self.head.view.get("echo_logprobs"):
            return {}
        entries, partial = [], self.head.view.get("partial_tokens", {})
        for row in tokens:
            own, *others = (
                {"token_id": token, "token": text, "logprob": logprob, "bytes": None}
                for token, text, logprob, _ in row
            )
            own_id, own_text, _, _ = row[0]
            known = partial.get(str(own_id)) if REPLACEMENT in own_text else None
            data = bytes.fromhex(known) if known else own_text.encode()
            entries.append(own | {"bytes": data, "top_logprobs": others})
        offsets = TextOffsets()
        offsets.add_text(self._echo(choice))
        lists = self._lists(entries, offsets)
        lists["top_logprobs"][0] = None
        return lists

    def _whole_choice(self, index: int, events: Iterable[Event]) -> tuple[dict[str, Any], Any]:
        self._offsets.pop(index, None)
        return super()._whole_choice(index, self._text_first(index, events))

    def _text_first(self, choice: int, events: Iterable[Event]) -> Iterator[Event]:
        """Delay each logprobs event until its text has been added to the offsets, as streaming does."""
        held: list[Event] = []
        for event in events:
            _, kind, payload = event
            if kind == "logprobs":
                self._wants_offsets = True
                held.append(event)
                continue
            if kind == "text" and self._wants_offsets:
                self._offsets_of(choice).add_text(payload)
            if kind != "jail":
                yield from held
                held = []
            yield event
        yield from held

    def _fold(self, choice: int, events: list[Event]) -> dict[str, Any]:
        text = "".join(payload for _, kind, payload in events if kind == "text")
        return {
            "text": self._echo(choice) + text,
            **self._prompt_ids(choice),
            **self._prompt_logprobs(events),
        }


def _written(entry: dict[str, Any]) -> bytes:
    """Return what a token adds to the text. A hidden special token, or one in a stop string, adds nothing."""
    is_hidden = entry.get("part", "text") != "text" and REPLACEMENT not in entry["token"]
    return b"" if is_hidden else bytes(entry["bytes"])
