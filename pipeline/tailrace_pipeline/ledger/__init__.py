"""Keeps the database's account of the streams: open ones, their budgets, and the usage of ended ones."""
