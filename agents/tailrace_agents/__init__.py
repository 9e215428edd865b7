"""The engine agent and its back ends."""
