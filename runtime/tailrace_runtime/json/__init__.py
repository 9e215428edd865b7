"""JSON as every service reads, writes and checks it."""
