"""Converts a conversation or a text to the token ids that the model expects."""

from tailrace_gateway.prompting.conversation import Conversation, Prompt
from tailrace_gateway.prompting.images import image_mark
from tailrace_gateway.prompting.prompter import Prompter

__all__ = ["Conversation", "Prompt", "Prompter", "image_mark"]
