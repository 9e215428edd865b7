"""Grammars for vLLM, as xgrammar's structural tags."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, assert_never

from tailrace_agents.backends.base import Refusal
from tailrace_agents.backends.common import tokenizer_of
from tailrace_agents.grammar import matchers
from tailrace_agents.grammar.json_strings import check_dialect, with_valid_strings
from tailrace_agents.grammar.nodes import (
    MAX_INDENT,
    JsonValue,
    Node,
    Or,
    Prose,
    Regex,
    Repeat,
    Seq,
    Source,
    Tag,
    Unenforceable,
)
from tailrace_agents.grammar.resuming import remainder
from tailrace_agents.grammar.turn import compile_turn
from tailrace_runtime.formats import reasoning_in_force
from tailrace_schemas.records.job import Constraint
from tailrace_schemas.records.model_card import ModelCard

_CACHED = 64
_MAX_NODES = 200_000
_PROBE = "tailrace 7 obeys"


class StructuralTags:
    """Builds structural tags, and blocks while it does. Without `xgrammar`, llguidance checks them first."""

    def __init__(self, card: ModelCard, xgrammar: Any = None) -> None:
        self._card, self._xgrammar = card, xgrammar
        # An agentic client sends the same tools with every turn.
        self._cached = lru_cache(_CACHED)(self._build)

    def build(self, constraint: Constraint) -> dict[str, str]:
        """Return the value for vLLM's `structured_outputs`."""
        return self._cached(constraint.model_dump_json())

    def build_rest(self, constraint: Constraint, generated: Sequence[int]) -> dict[str, str]:
        """Return the grammar for what is yet to be written, for a vLLM that lacks Tailrace's scheduler."""
        output = tokenizer_of(self._card).decode(list(generated), skip_special_tokens=False)
        if rest := remainder(constraint, self._card, output) if generated else constraint:
            return self.build(rest)
        message = (
            "The engine was lost, and a vLLM without Tailrace's scheduler cannot take up a grammar midway. "
            "Send the request again."
        )
        raise Refusal(message, status=503, code="engine_lost")

    def probe(self) -> tuple[list[int], dict[str, str], str]:
        """Return a prompt that opens reasoning, a grammar, and the only text that matches the grammar."""
        row = reasoning_in_force(self._card.reasoning_parser, self._card.tool_parser)
        prompt = tokenizer_of(self._card).encode(row.open if row else "<think>").ids
        return prompt, self._compile(_PROBE, is_checked=False), _PROBE

    def _build(self, text: str) -> dict[str, str]:
        constraint = Constraint.model_validate_json(text)
        compile_node = partial(self._compile, is_checked=constraint.structural_tag is None)
        return compile_turn(constraint, self._card, compile_node)

    def _compile(self, node: Node, is_checked: bool) -> dict[str, str]:
        """Compile the node for vLLM. `is_checked` is whether llguidance can validate the node."""
        if isinstance(node, Source) and not self._xgrammar:
            return {"grammar": node.text}
        try:
            tag = json.dumps({"type": "structural_tag", "format": _TagWriter(self._xgrammar).format(node)})
            grammar = self._xgrammar.Grammar.from_structural_tag(tag) if self._xgrammar else None
        except (RuntimeError, ValueError) as error:
            # xgrammar's messages start with a time and a location in its own source.
            message = re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error).strip().split("\n")[0])
            raise Unenforceable(message[:300]) from None
        if is_checked and not self._xgrammar:
            matchers.check(node)
        # Under a structural tag, vLLM lets special tokens pass for text. Only markers need that.
        if isinstance(node, Regex) and not node.until:
            return {"regex": node.pattern}
        if isinstance(node, JsonValue | Source) and self._xgrammar:
            # This is not sent as `json`, for which vLLM puts no bound on whitespace.
            return {"grammar": str(grammar)}
        return {"structural_tag": tag}


class _TagWriter:
    def __init__(self, xgrammar: Any) -> None:
        self._xgrammar = xgrammar
        self._budget = _MAX_NODES

    def format(self, node: Node) -> dict[str, Any]:
        self._budget -= 1
        if self._budget < 0:
            raise Unenforceable("it is too large")
        match node:
            case str():
                return {"type": "const_string", "value": node}
            case Seq():
                return {"type": "sequence", "elements": [self.format(part) for part in node.parts]}
            case Or():
                return {"type": "or", "elements": [self.format(option) for option in node.options]}
            case Repeat():
                most = -1 if node.most is None else node.most
                return {"type": "repeat", "min": node.least, "max": most, "content": self.format(node.node)}
            case Prose():
                avoid = [*node.avoid, *([node.until] if node.until else [])]
                return self._then({"type": "any_text", "excludes": avoid}, node.until)
            case Regex():
                if node.until:
                    check_dialect(node.pattern)
                return self._then({"type": "regex", "pattern": node.pattern}, node.until)
            case JsonValue():
                return {
                    "type": "json_schema",
                    "json_schema": with_valid_strings(node.schema),
                    "max_whitespace_cnt": MAX_INDENT + 1,
                }
            case Source():
                return {"type": "grammar", "grammar": self._ebnf(node.text)}
            case Tag():
                return node.format
        assert_never(node)

    def _then(self, first: dict[str, Any], text: str | None) -> dict[str, Any]:
        return {"type": "sequence", "elements": [first, self.format(text)]} if text else first

    def _ebnf(self, source: str) -> str:
        if re.search(r"^\s*[\w-]+\s*::=", source, re.MULTILINE):
            return source
        if not self._xgrammar:
            raise Unenforceable("beside reasoning or tools, the upstream engine takes EBNF but not Lark")
        return str(self._xgrammar.Grammar.from_lark(source))
