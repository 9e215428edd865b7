"""What an engine reads from Kafka and writes to it."""
