"""Kafka access, through aiokafka's clients."""
