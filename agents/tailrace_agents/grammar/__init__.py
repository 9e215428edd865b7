"""Turns a job's `Constraint` into a grammar in the model's own format.

`turn` describes the output as a tree of `nodes`, which `tags` writes for vLLM and `matchers` for llguidance.
"""

from tailrace_agents.grammar.matchers import Matchers
from tailrace_agents.grammar.tags import StructuralTags

__all__ = ["Matchers", "StructuralTags"]
