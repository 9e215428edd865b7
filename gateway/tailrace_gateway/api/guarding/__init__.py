"""Checks a request's input before anything is written, and runs classifiers for its `moderation` field."""
