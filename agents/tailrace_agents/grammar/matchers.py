"""Grammars for llguidance, which the transformers engine asks for a mask at every step."""

import json
import re
from typing import Any, assert_never

import llguidance
from tokenizers import Tokenizer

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
    exactly,
)
from tailrace_agents.grammar.turn import compile_turn
from tailrace_schemas.records.job import Constraint
from tailrace_schemas.records.model_card import ModelCard

# llguidance repeats a whitespace pattern without limit, so the layout goes into the separators.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": rf",( |\n {{0,{MAX_INDENT}}})?",
    "key_separator": ": ?",
}
_ANYTHING = "(?s:.*)"


class Matchers:
    """Builds matchers, and blocks while it does. They can replay tokens, so a stream can change engines."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer) -> None:
        self._card = card
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(card, tokenizer))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=card.eos_token_ids or None)

    def build(self, constraint: Constraint) -> Any:
        return compile_turn(constraint, self._card, self._compile)

    def _compile(self, node: Node) -> Any:
        matcher = llguidance.LLMatcher(self._tokenizer, _Lark().write(node), log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some errors appear only with the first mask.
        if matcher.is_error():
            raise Unenforceable(_reason(matcher.get_error()))
        return matcher


def check(node: Node) -> None:
    if error := llguidance.LLMatcher.validate_grammar(_Lark().write(node)):
        raise Unenforceable(_reason(error))


def _reason(error: str) -> str:
    """Return the error's message without its quoted grammar lines, which the client never saw."""
    lines = [line.strip() for line in error.splitlines()]
    message = next((line for line in lines if line.startswith("error:")), lines[0])
    return re.sub(r"^(error: |at \d+\(\d+\): )+", "", message)[:300]


class _Vocabulary:
    """Presents added tokens to llguidance as plain text, which is how the grammar writes markers."""

    bos_token_id = None

    def __init__(self, card: ModelCard, tokenizer: Tokenizer) -> None:
        size = max(card.vocab_size, tokenizer.get_vocab_size())
        self.special_token_ids = card.eos_token_ids or [size - 1]
        self.eos_token_id = self.special_token_ids[0]
        self._native = llguidance.LLTokenizer(card.tokenizer_json, n_vocab=size, eos_token=self.eos_token_id)
        known = set(tokenizer.get_vocab().values())
        self.tokens = [self._native.decode_bytes([token]) if token in known else b"" for token in range(size)]
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff" + self.tokens[token]  # For llguidance, 0xff marks a special token.

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = self._native.tokenize_bytes(text)
        return tokens


class _Lark:
    def __init__(self) -> None:
        self._rules: list[str] = []
        self._names: dict[Node, str] = {}
        self._grammars: list[dict[str, Any]] = []

    def write(self, node: Node) -> str:
        # Forcing would have the model spell out what two markers share, instead of picking one's token.
        start = f'%llguidance {{"no_forcing": true}}\nstart: {self._name(node)}'
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([start, *self._rules])}, *self._grammars]})

    def _name(self, node: Node) -> str:
        if node not in self._names:
            name = self._names[node] = f"r{len(self._names)}"
            lazy = isinstance(node, Prose | Regex) and node.until
            self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {self._body(node, name)}")
        return self._names[node]

    def _body(self, node: Node, name: str) -> str:
        match node:
            case str():
                # The lexer is greedy and never goes back, so longer literals would shadow one another.
                return " ".join(map(_quoted, node)) or '""'
            case Seq():
                return " ".join(map(self._name, node.parts))
            case Or():
                return " | ".join(map(self._name, node.options))
            case Repeat():
                return f"{self._name(node.node)}{{{node.least},{'' if node.most is None else node.most}}}"
            case Prose():
                text = f"{_slashed(_ANYTHING)} {_quoted(node.until)}" if node.until else _slashed(_ANYTHING)
                avoided = _slashed(f"{_ANYTHING}({'|'.join(map(exactly, node.avoid))}){_ANYTHING}")
                return self._terminal(name, f"({text}) & ~{avoided}" if node.avoid else text)
            case Regex():
                until = _quoted(node.until) if node.until else ""
                return self._terminal(name, f"{_slashed(node.pattern)} {until}")
            case JsonValue():
                return f"%json {json.dumps(node.schema | {'x-guidance': _JSON_OPTIONS})}"
            case Source():
                return self._source(node.text, name)
            case Tag():
                raise Unenforceable("only vLLM enforces a structural tag")
        assert_never(node)

    def _terminal(self, name: str, body: str) -> str:
        self._rules.append(f"{name.upper()}: {body}")
        return name.upper()

    def _source(self, text: str, name: str) -> str:
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            self._grammars.append({"name": name, "lark_grammar": any_to_lark(text)})
        except Exception as error:  # Its parser raises plain Exception.
            raise Unenforceable(_reason(str(error) or "it is neither Lark nor EBNF")) from None
        return f"@{name}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _slashed(pattern: str) -> str:
    escapes = {"/": "\\/", "\n": "\\n", "\\\n": "\\n", "\r": "\\r", "\\\r": "\\r"}
    escaped = re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern, flags=re.DOTALL)
    return f"/{escaped}/"
