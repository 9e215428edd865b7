"""Reads options from flags, the environment and `--config`, including those of `vllm serve`."""
