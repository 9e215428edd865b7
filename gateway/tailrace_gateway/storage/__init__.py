"""Files and batches, in object storage."""
