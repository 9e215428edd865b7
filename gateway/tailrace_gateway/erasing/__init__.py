"""`tailrace erase`.

`eraser` finds the `targets` in the database, and deletes them. `lines` takes them out of shared files and
batches. `log_search` finds their records in Kafka, and `forgetting` waits until those are trimmed.
"""
