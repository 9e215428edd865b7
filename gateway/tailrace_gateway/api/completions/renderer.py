"""Clean events as a text completion."""

from collections.abc import Iterable
from typing import Any, ClassVar

from tailrace_gateway.api.common.choices import ChoicesRenderer, token_logprobs
from tailrace_gateway.api.common.prompt_logprobs import as_vllm_has_them
from tailrace_gateway.api.common.wire import encode
from tailrace_schemas.clean import Event, PromptToken
from tailrace_schemas.results import Head


class CompletionsRenderer(ChoicesRenderer):
    chunk_object = whole_object = "text_completion"
    nothing: ClassVar[dict[str, Any]] = {"text": ""}

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._after = b',"logprobs":null,"finish_reason":null}' + self._end
        self._offsets: dict[int, int] = {}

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
        if kind != "text":
            return self._render_shared(choice, kind, payload)
        if self._held or self._is_detailed:
            return self._chunk(choice, {"text": payload})
        return b"%b%b%b" % (self._before_text[choice], encode(payload), self._after)

    def _echo(self, choice: int) -> str:
        prompts: list[str] = self.head.view.get("echo", [])
        return prompts[choice * len(prompts) // self.head.choices] if prompts else ""

    def _logprobs(self, choice: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets.get(choice, 0))
            self._offsets[choice] = offsets[-1] + len(entry["token"])
        shown = token_logprobs(entries, self._token_ids)
        return {
            "tokens": [entry["token"] for entry in shown],
            "token_logprobs": [entry["logprob"] for entry in shown],
            # The sampled token is always among them, as at OpenAI.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in shown
            ],
            "text_offset": offsets,
        }

    def _echoed_logprobs(self, choice: int, tokens: list[PromptToken]) -> dict[str, list[Any]]:
        if not self.head.view.get("echo_logprobs"):
            return {}
        entries = []
        for row in tokens:
            own, *others = (
                {"token_id": token, "token": text, "logprob": logprob, "bytes": None}
                for token, text, logprob, _ in row
            )
            entries.append(own | {"top_logprobs": others})
        lists = self._logprobs(choice, entries)
        lists["top_logprobs"][0] = None
        return lists

    def _whole_choice(self, index: int, events: Iterable[Event]) -> tuple[dict[str, Any], Any]:
        self._offsets.pop(index, None)
        return super()._whole_choice(index, events)

    def _fold(self, choice: int, events: list[Event]) -> dict[str, Any]:
        text = "".join(payload for _, kind, payload in events if kind == "text")
        fields = {"text": self._echo(choice) + text, **self._prompt_ids(choice)}
        if self.head.view.get("prompt_logprobs"):
            tokens = next((payload for _, kind, payload in events if kind == "prompt"), None)
            return fields | {"prompt_logprobs": tokens and as_vllm_has_them(tokens)}
        return fields
