"""OpenAI's Files and Batches, and Anthropic's Message Batches. Dispatchers do the work."""
