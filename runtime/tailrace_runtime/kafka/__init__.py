"""Kafka access, on the protocol layer of aiokafka."""
