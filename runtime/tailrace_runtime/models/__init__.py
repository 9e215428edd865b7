"""What engines publish about their models: cards and the hashes of cached prompts."""
