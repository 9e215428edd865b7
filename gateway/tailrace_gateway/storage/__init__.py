"""What is at rest: stored streams, files, batches and waiting work, in the database and the file store."""
