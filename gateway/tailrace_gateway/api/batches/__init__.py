"""OpenAI's Files and Batches, and Anthropic's Message Batches. Dispatchers do the work."""

from tailrace_gateway.api.batches import anthropic, files, openai

OPERATIONS = [*files.OPERATIONS, *openai.OPERATIONS, *anthropic.OPERATIONS]
