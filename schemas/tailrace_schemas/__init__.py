"""Pydantic models of the HTTP APIs and of every Kafka record."""
