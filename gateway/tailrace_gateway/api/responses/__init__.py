"""The Responses API. `routes.py` has its operations."""
