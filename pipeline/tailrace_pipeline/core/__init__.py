"""Applies a `tokens` lane's entries deterministically, with no Kafka, clock or randomness."""
