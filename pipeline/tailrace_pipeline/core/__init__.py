"""What a `tokens` lane means: a deterministic function of its entries, with no Kafka, clock or randomness."""
