"""Converts requests to token ids for one model."""

import logging
from collections.abc import Sequence
from functools import partial

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.budget import Budget, run
from tailrace_gateway.prompting.chat import ChatFormat
from tailrace_gateway.prompting.conversation import Conversation, Prompt
from tailrace_gateway.prompting.encoder import Encoder, TooManyTokens
from tailrace_gateway.prompting.images import ImageSlots, without_marks
from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_gateway.prompting.tokenizer import Tokenizer, Untokenizable, release_free_memory
from tailrace_gateway.prompting.turn_tokens import TurnGuard
from tailrace_gateway.prompting.turns import text_of
from tailrace_runtime.formats import reasoning_in_force, reasoning_state
from tailrace_schemas.records.job import TokenIds
from tailrace_schemas.records.model_card import ModelCard

log = logging.getLogger(__name__)

# Overlong text is still tokenized for counting or truncation, up to this or twice the context if larger.
MIN_TOKEN_LIMIT = 1 << 18
# Every marker that opens reasoning is shorter than this many tokens.
_TAIL_TOKENS = 64


class Prompter:
    """Builds one model's prompts. Bad input raises a 400 `ApiError`. Construct it in a thread: it blocks."""

    def __init__(self, card: ModelCard, *, trust_special_tokens: bool = False) -> None:
        self._card = card
        # This is true if the model has markers for reasoning.
        self.reasons = reasoning_in_force(card.reasoning_parser, card.tool_parser) is not None
        self._formats: dict[str, ChatFormat] = {}
        self._why_no_chat = (
            "This model has no chat template. Use /v1/completions, or start its engine with --chat-template."
        )
        for name in card.chat_templates.keys() & {"default", "tool_use"}:
            try:
                template = ChatTemplate(card.chat_templates[name], card.special_tokens)
                self._formats[name] = ChatFormat(template, card.tool_parser, card.template_defaults)
            except ApiError as error:
                log.warning("%s", error.message)
                self._why_no_chat = error.message
        sample = "".join(self._formats[name].sample for name in sorted(self._formats))
        self._tokenizer = Tokenizer(card.tokenizer_json, sample)
        self.framing = self._tokenizer.framing
        for chat in self._formats.values():
            chat.images = ImageSlots.of(chat.template, chat.sample, self._tokenizer.added_tokens)
        self.shows_images = bool(self._formats) and all(chat.images for chat in self._formats.values())
        self._guards: dict[str, TurnGuard] = {}
        if not trust_special_tokens:
            eos_tokens = self.token_strings(card.eos_token_ids)
            for name, chat in self._formats.items():
                self._guards[name] = TurnGuard(chat, self._tokenizer.added_tokens, eos_tokens)
        release_free_memory()
        self._encoder = Encoder(self._tokenizer, max(2 * card.max_model_len, MIN_TOKEN_LIMIT))

    async def chat(self, conversation: Conversation, tenant: str | None) -> Prompt:
        name = "tool_use" if conversation.tools and "tool_use" in self._card.chat_templates else "default"
        if name not in self._formats:
            raise ApiError(400, self._why_no_chat, param="model")
        try:
            text = await run(partial(self._render, name, conversation))
        except RecursionError:
            raise ApiError(400, "A tool or a call is nested too deeply.", param="messages") from None
        text, numbers = without_marks(text) if conversation.images else (text, [])
        tokens = await self.text(text, conversation.add_special_tokens, tenant, "messages")
        continued = (
            text_of(conversation.messages[-1]["content"]) if conversation.continue_final_message else ""
        )
        starts_in_reasoning, may_reason = reasoning_state(
            self._card.reasoning_parser, self._card.tool_parser, text, continued
        )
        calls = sum(len(message.get("tool_calls") or ()) for message in conversation.messages)
        return Prompt(
            tokens, starts_in_reasoning, may_reason, calls, [conversation.images[n] for n in numbers]
        )

    async def text(
        self, text: str, add_special_tokens: bool, tenant: str | None, param: str = "prompt"
    ) -> TokenIds:
        try:
            return await run(partial(self._encoder.encode, text, add_special_tokens, tenant))
        except TooManyTokens:
            message = (
                f"This model's maximum context length is {self._card.max_model_len} tokens. "
                f"However, your prompt is too long: it has more than {self._encoder.max_tokens} tokens."
            )
            raise ApiError(400, message, param=param, code="context_length_exceeded") from None
        except Untokenizable as error:
            raise ApiError(
                400, f"The model's tokenizer cannot read this text: {error}", param=param
            ) from None

    async def ends_in_reasoning(self, tokens: TokenIds) -> bool:
        """Return whether a prompt that the client rendered itself ends inside a reasoning block."""
        tail = await self.decode(tokens[-_TAIL_TOKENS:])
        starts_in_reasoning, _ = reasoning_state(self._card.reasoning_parser, self._card.tool_parser, tail)
        return starts_in_reasoning

    async def decode(self, token_ids: Sequence[int]) -> str:
        try:
            return await run(partial(self._tokenizer.decode, token_ids))
        except OverflowError:
            raise _no_such_token() from None

    def token_strings(self, token_ids: Sequence[int]) -> list[str]:
        """Return the vocabulary's spelling of each id, such as `Ġthe`, or "" for an id with no token."""
        try:
            return [self._tokenizer.token(token_id) for token_id in token_ids]
        except OverflowError:
            raise _no_such_token() from None

    def _render(self, name: str, conversation: Conversation, budget: Budget) -> str:
        if guard := self._guards.get(name):
            conversation = guard.guarded(conversation, budget)
        return self._formats[name].render(conversation, budget)


def _no_such_token() -> ApiError:
    return ApiError(400, "A token id is outside the vocabulary.", param="tokens")
