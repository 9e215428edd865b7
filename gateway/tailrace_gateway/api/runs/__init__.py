"""Runs, which are responses of several steps: turns of the model, calls of MCP tools, and summaries.

Each turn is an ordinary stream. A stored run saves each step before the next, so it outlives its process.
"""
