"""The worker process, which keeps each lane's state in step with Kafka and writes its output."""
