"""OpenAI's Files and Batches APIs, and Anthropic's Message Batches API. Dispatchers run the batches."""
