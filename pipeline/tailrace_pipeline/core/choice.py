"""One choice of a stream: its tokens, its text machine and its timing."""

from array import array
from functools import cache
from typing import Any
from zlib import crc32

import orjson

from tailrace_pipeline.text import TokenMachine, Vocabulary
from tailrace_schemas.records.clean import PromptToken
from tailrace_schemas.records.job import Parsing, pack_tokens, unpack_tokens
from tailrace_schemas.records.snapshots import ChoiceState
from tailrace_schemas.records.tokens import PromptLogprobs, TokenLogprobs


class Choice:
    __slots__ = (*ChoiceState.model_fields, "index", "machine")

    def __init__(self, stream_id: str, index: int, vocabulary: Vocabulary, parsing: Parsing) -> None:
        self.index = index
        self.machine = TokenMachine(vocabulary, parsing, f"{stream_id}/{index}")
        self.tokens = array("I")
        self.checksum = 0
        # The reason that was passed to `machine.finish`, or None while the choice runs.
        self.finished: Any = None
        # Logprobs of tokens whose text has not been sent yet, or only their ids if no more was requested.
        self.logprobs: list[dict[str, Any]] = []
        self.first_t: float | None = None
        self.first_step = 0
        self.last_t = self.longest_gap = self.jailed_ms = 0.0
        self.held_since: float | None = None
        self.held_for: str | None = None
        self.has_prompt_logprobs = False

    def note(self, pieces: list[tuple[str, Any]]) -> None:
        for kind, payload in pieces:
            data = payload.encode() if kind == "text" else orjson.dumps((kind, payload))
            self.checksum = crc32(data, self.checksum)

    def time_jail(self, t: float, why: str | None) -> None:
        if self.held_since is not None:
            self.jailed_ms += max(t - self.held_since, 0)
        self.held_since, self.held_for = t if why else None, why

    def state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ChoiceState.model_fields}
        return {**state, "tokens": pack_tokens(self.tokens)}

    def restore(self, state: ChoiceState) -> bool:
        """Replay the tokens without emitting events, and return whether they give the same output as before.

        After a change to a parser they may not. The counts are restored even then.
        """
        tokens, feed = unpack_tokens(state.tokens), self.machine.feed
        reported = len(tokens) - len(state.logprobs)
        for token in tokens[:reported]:
            if isinstance(out := feed(token), str):
                self.checksum = crc32(out.encode(), self.checksum)
            else:
                self.note(out)
        for token in tokens[reported:]:
            self.note(self.machine.feed_attributed(token))
        if self.machine.attribution:
            self.machine.attribution.drain()
        if state.finished:
            self.note(self.machine.finish(state.finished))
        same = self.checksum == state.checksum and (bool(state.finished) or not self.machine.done)
        for name, value in state:
            setattr(self, name, tokens if name == "tokens" else value)
        if self.held_since is not None and not self.held_for:
            self.held_for = self.machine.why_holding()
        return same


def describe_logprobs(vocabulary: Vocabulary, token: int, logprobs: TokenLogprobs) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "token_id": token,
            "bytes": list(data),
            "logprob": logprob,
        }

    logprob, alternatives = logprobs
    return {**describe(token, logprob), "top_logprobs": [describe(*pair) for pair in alternatives]}


def describe_prompt(vocabulary: Vocabulary, entry: PromptLogprobs) -> list[PromptToken]:
    @cache
    def text(token: int) -> str:
        return vocabulary.token_bytes(token).decode(errors="replace")

    described: list[PromptToken] = [[(entry.first_token, text(entry.first_token), None, None)]]
    for row in entry.rows:
        described.append([(token, text(token), logprob, rank) for token, logprob, rank in row])
    return described
