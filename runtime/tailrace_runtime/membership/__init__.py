"""Which processes are alive, and whether their clocks agree."""
