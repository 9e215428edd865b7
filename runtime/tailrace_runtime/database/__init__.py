"""The SQL database, which holds all that is at rest: stored streams, files, batches and the queue."""
