"""Both grammar libraries behind one face, on a small vocabulary in which every marker is a special token."""

import functools
import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailrace_agents.grammar import Matchers, StructuralTags
from tailrace_runtime import formats
from tailrace_schemas.records.model_card import ModelCard

EOS = "<|the end|>"


def _markers(rows):
    literals = set()
    for row in filter(None, rows):
        for part in (row, getattr(row, "arguments", None), getattr(row, "frames", None)):
            literals |= {value for value in vars(part).values() if isinstance(value, str)} if part else set()
    tags = r"</?[^<>\n\"]+>|\[/?[A-Z_]+\]|\]<\]minimax\[>\[|◁/?think▷|Here is my [a-z ]+:|<\|\"\|>"
    # A random walk would never spell a closer that is made of several markers.
    closers = {literal for literal in literals if literal.startswith("<|close|>")}
    return sorted({tag for literal in literals for tag in re.findall(tags, literal)} | closers)


class Family:
    def __init__(self, library, tool_parser, reasoning_parser=None, special=True):
        rows = [formats.tool_format(tool_parser), formats.reasoning_in_force(reasoning_parser, tool_parser)]
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.markers = _markers(rows) if special else []
        self.tokenizer.add_special_tokens([EOS, *self.markers])
        self.eos, self.size = self.tokenizer.token_to_id(EOS), self.tokenizer.get_vocab_size()
        self.card = ModelCard(
            tokenizer_json=self.tokenizer.to_str(),
            eos_token_ids=[self.eos],
            vocab_size=self.size,
            max_model_len=4096,
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
        )
        self._library = library

    def grammar(self, constraint):
        return (_Llguidance if self._library == "llguidance" else _Xgrammar)(self, constraint)


class _Grammar:
    def accepts(self, text):
        """Token by token through the masks, as an engine goes."""
        self.reset()
        for token in [*self.family.tokenizer.encode(text).ids, self.family.eos]:
            if not self.mask() >> token & 1:
                return False
            self.consume(token)
        return True

    def walk(self, random, limit=1500):
        """A random text that the grammar admits; None if it grew too long."""
        self.reset()
        family, tokens = self.family, []
        printable = family.tokenizer.encode("".join(map(chr, [10, *range(32, 127)]))).ids
        weights = dict.fromkeys(range(family.size), 1e-9) | dict.fromkeys(printable, 1)
        weights |= dict.fromkeys([*family.tokenizer.encode('"]}').ids, *range(family.eos, family.size)], 12)
        while len(tokens) < limit:
            mask = self.mask()
            allowed = [token for token in range(family.size) if mask >> token & 1]
            assert allowed, f"a dead end after {family.tokenizer.decode(tokens, skip_special_tokens=False)!r}"
            (token,) = random.choices(allowed, [weights[token] for token in allowed])
            if token == family.eos:
                return family.tokenizer.decode(tokens, skip_special_tokens=False)
            self.consume(token)
            tokens.append(token)
        return None


class _Llguidance(_Grammar):
    def __init__(self, family, constraint):
        self.family = family
        self._start = Matchers(family.card, family.tokenizer).build(constraint)

    def reset(self):
        self._matcher = self._start.deep_copy()

    def mask(self):
        mask = self._matcher.compute_bitmask()
        assert not self._matcher.is_error(), self._matcher.get_error()
        return int.from_bytes(mask, "little")

    def consume(self, token):
        assert self._matcher.consume_token(token), self._matcher.get_error()


class _Xgrammar(_Grammar):
    def __init__(self, family, constraint):
        import xgrammar

        self.family = family
        # Added tokens are given as they are; the rest are letters that stand for bytes.
        letters = {letter: bytes([byte]) for byte, letter in _byte_letters().items()}
        words = map(family.tokenizer.id_to_token, range(family.size))
        vocabulary = [letters.get(word) or word.encode() for word in words]
        info = xgrammar.TokenizerInfo(vocabulary, xgrammar.VocabType.RAW, stop_token_ids=[family.eos])
        ((kind, source),) = StructuralTags(family.card, xgrammar).build(constraint).items()
        compiled = getattr(xgrammar.GrammarCompiler(info, max_threads=1), f"compile_{kind}")(source)
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._mask = xgrammar.allocate_token_bitmask(1, family.size)
        self.reset = self._matcher.reset

    def mask(self):
        self._matcher.fill_next_token_bitmask(self._mask)
        return int.from_bytes(self._mask.numpy().tobytes(), "little")

    def consume(self, token):
        assert self._matcher.accept_token(token)


@functools.cache
def _byte_letters():
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    return {byte: chr(byte) for byte in plain} | {byte: chr(256 + n) for n, byte in enumerate(others)}


def write_calls(row, calls):
    """What the family writes for these (name, arguments) pairs, straight from its row."""
    texts = [_call(row, index, *call) for index, call in enumerate(calls, row.first_index)]
    if row.frame_open:
        return row.frame_separator.join(
            row.frame_open.replace(formats.NAME, name)
            + row.section_open
            + text
            + row.section_close
            + row.frame_close
            for (name, _), text in zip(calls, texts, strict=True)
        )
    return row.section_open + row.separator.join(texts) + row.section_close


def _json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def _call(row, index, name, arguments):
    syntax = row.arguments
    if isinstance(syntax, formats.Envelope):
        envelope = {syntax.index_key: str(index)} if syntax.index_key else {}
        envelope |= (
            {syntax.name_key: name, syntax.arguments_key: arguments} if syntax.name_key else {name: arguments}
        )
        return (
            row.call_open
            + _json(envelope, separators=(",", ":") if syntax.compact else None)
            + row.call_close
        )
    close = row.name_close.replace(formats.INDEX, str(index)).replace(formats.CALL_ID, "a1B2c3D4e")
    head = row.call_open + row.name_prefix + name + row.name_suffix + close
    return head + _arguments(syntax, arguments) + row.call_close


def _arguments(syntax, arguments):
    if isinstance(syntax, formats.Json):
        return _json(arguments)
    if isinstance(syntax, formats.Nested):
        return _nested(syntax, arguments)
    if isinstance(syntax, formats.Literals):
        pairs = (key + syntax.assign + _literal(syntax, value) for key, value in arguments.items())
        return syntax.open + syntax.comma.join(pairs) + syntax.close
    text = ""
    for key, value in arguments.items():
        kind = (
            "string"
            if isinstance(value, str)
            else {int: "integer", bool: "boolean", list: "array"}.get(type(value))
        )
        text += syntax.key_open + key + dict(syntax.typed_key_close).get(kind or "object", syntax.key_close)
        text += syntax.padding + (value if kind == "string" else _json(value)) + syntax.padding
        text += syntax.value_close + syntax.gap
    return text


def _nested(syntax, value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _json(value)
    pairs = value.items() if isinstance(value, dict) else [(syntax.item, each) for each in value]
    return "".join(f"{syntax.prefix}<{k}>{_nested(syntax, v)}{syntax.prefix}</{k}>" for k, v in pairs)


def _literal(syntax, value):
    if isinstance(value, list):
        return "[" + syntax.comma.join(_literal(syntax, each) for each in value) + "]"
    if isinstance(value, dict):
        keys = [key + ":" if syntax.quote else _json(key) + ": " for key in value]
        values = [_literal(syntax, each) for each in value.values()]
        return "{" + syntax.comma.join(map(str.__add__, keys, values)) + "}"
    if syntax.quote and isinstance(value, str):
        return syntax.quote + value + syntax.quote
    return repr(value) if isinstance(value, bool) and not syntax.quote else _json(value)
