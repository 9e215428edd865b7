"""One model's way from requests to token ids."""

from array import array
from collections.abc import Sequence

from tokenizers import Tokenizer

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.conversation import Conversation, Prompt
from tailrace_gateway.prompting.template import ChatTemplate
from tailrace_schemas.job import TokenIds
from tailrace_schemas.model_card import ModelCard


class Prompter:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._tokenizer = Tokenizer.from_str(card.tokenizer_json)

    async def chat(self, conversation: Conversation, tenant: str | None) -> Prompt:
        if "default" not in self._card.chat_templates:
            raise ApiError(400, "This model has no chat template.", param="model")
        template = ChatTemplate(self._card.chat_templates["default"], self._card.special_tokens)
        text = template.render(
            conversation.messages,
            conversation.tools or None,
            conversation.add_generation_prompt,
            **conversation.template_kwargs,
        )
        tokens = await self.text(text, conversation.add_special_tokens, tenant)
        calls = sum(len(message.get("tool_calls") or ()) for message in conversation.messages)
        return Prompt(tokens, False, True, calls)

    async def text(self, text: str, add_special_tokens: bool, tenant: str | None) -> TokenIds:
        return array("I", self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    async def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens))

    def token_strings(self, token_ids: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token_id) or "" for token_id in token_ids]
