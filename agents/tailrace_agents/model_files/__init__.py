"""Reads a model's small files into the card that an engine publishes. Never needs the weights."""

from tailrace_agents.model_files.card import load_card, served_names

__all__ = ["load_card", "served_names"]
