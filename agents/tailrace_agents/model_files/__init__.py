"""Reads a model's small files, never its weights, into the card that an engine publishes."""

from tailrace_agents.model_files.card import load_card, served_names

__all__ = ["load_card", "served_names"]
