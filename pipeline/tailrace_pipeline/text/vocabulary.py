"""Maps token ids to bytes, straight from a `tokenizer.json`."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import orjson

SUBSET_VERSION = 1
MAX_TOKEN_ID = 1 << 22
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    """Stores all pieces in one block of bytes, and converts a piece when a stream first uses it."""

    def __init__(self, tokenizer_json: str, eos_token_ids: Sequence[int]) -> None:
        tokenizer = orjson.loads(tokenizer_json)
        listed = tokenizer["model"].get("vocab") or {}
        if isinstance(listed, dict):
            pieces = {token_id: piece for piece, token_id in listed.items()}
        else:
            pieces = {token_id: entry[0] for token_id, entry in enumerate(listed)}
        added = tokenizer.get("added_tokens") or []
        pieces.update({token["id"]: token["content"] for token in added})
        special = [token["id"] for token in added if token.get("special")]
        self._load(pieces, special, eos_token_ids, tokenizer.get("decoder"))

    @classmethod
    def from_subset(cls, subset: Mapping[str, Any]) -> "Vocabulary":
        """Load the result of `subset`. Raise `ValueError` for anything else."""
        vocabulary = cls.__new__(cls)
        try:
            if subset["v"] != SUBSET_VERSION:
                raise ValueError(f"the vocabulary has version {subset['v']!r}, which needs a newer release")
            pieces = {int(token_id): piece for token_id, piece in subset["pieces"].items()}
            vocabulary._load(pieces, subset["special"], subset["eos"], subset["decoder"])
            if vocabulary.scheme == "other":
                vocabulary.decode(["a"])
        except ValueError:
            raise
        except Exception as error:  # The tokenizer library raises no narrower kind.
            raise ValueError(f"the vocabulary is damaged ({error!r})") from None
        return vocabulary

    def subset(self, token_ids: Iterable[int]) -> dict[str, Any]:
        """Return JSON that decodes these ids exactly as the whole vocabulary does."""
        used = sorted(set(token_ids))
        return {
            "v": SUBSET_VERSION,
            "decoder": self._decoder,
            "pieces": {str(token_id): piece for token_id in used if (piece := self.piece(token_id))},
            "special": sorted(self.special_ids.intersection(used)),
            "eos": sorted(self.eos_token_ids),
        }

    def _load(
        self,
        pieces: dict[int, str],
        special: Iterable[int],
        eos: Iterable[int],
        decoder: dict[str, Any] | None,
    ) -> None:
        size = max(pieces, default=-1) + 1
        if size > MAX_TOKEN_ID:
            raise ValueError(f"token id {size - 1} is beyond the largest supported, {MAX_TOKEN_ID - 1}")
        encoded = [pieces.get(token_id, "").encode() for token_id in range(size)]
        self._block = b"".join(encoded)
        self._starts = array("I", accumulate(map(len, encoded), initial=0))
        self._decoder = decoder
        self.special_ids = frozenset(special)
        self.eos_token_ids = frozenset(eos)
        # Caches the ordinary tokens that decode to whole text in any context. Machines read it directly.
        self.texts: dict[int, str] = {}
        self._read_decoder(decoder or {})

    def _read_decoder(self, decoder: dict[str, Any]) -> None:
        steps = decoder.get("decoders", [decoder])
        kinds = " ".join(step.get("type", "") for step in steps)
        self.scheme: Literal["byte_level", "sentencepiece", "other"] = "other"
        self.byte_fallback = "ByteFallback" in kinds
        self.space = "▁"
        # The decoder strips this from the first token: its leading space, or every space mark in it.
        self.strips: Literal["space", "marks", None] = None
        first, last = (steps[0], steps[-1]) if steps else ({}, {})
        if kinds == "ByteLevel":
            self.scheme = "byte_level"
        elif kinds == "Metaspace":
            self.scheme, self.space = "sentencepiece", first["replacement"]
            prepends = first.get("prepend_scheme") != "never" and first.get("add_prefix_space", True)
            self.strips = "marks" if prepends else None
        elif re.fullmatch("Replace( ByteFallback)?( Fuse( Strip)?)?", kinds):
            stripping = kinds.endswith("Strip")
            usual = not stripping or (last["content"], last["start"], last["stop"]) == (" ", 1, 0)
            if usual and first["pattern"] == {"String": "▁"} and first["content"] == " ":
                self.scheme, self.strips = "sentencepiece", "space" if stripping else None

    def piece(self, token_id: int) -> str:
        """Return the token as the vocabulary spells it."""
        if not 0 <= token_id < len(self._starts) - 1:
            return ""
        return self._block[self._starts[token_id] : self._starts[token_id + 1]].decode()

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that the token adds in the middle of a text."""
        if text := self.texts.get(token_id):
            return text.encode()
        piece = self.piece(token_id)
        if self.scheme == "byte_level":
            try:
                return bytes(map(_BYTE_OF.__getitem__, piece))
            except KeyError:
                return piece.encode()
        if self.byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self.scheme == "sentencepiece" or not piece:
            return piece.replace(self.space, " ").encode()
        return self.decode(["a", piece]).removeprefix(self.decode(["a"])).encode()

    def decode(self, pieces: list[str]) -> str:
        """Decode with the tokenizer library. This is the slow path, for schemes without a table."""
        decoder = self._library_decoder
        return str(decoder.decode(pieces)) if decoder and pieces else " ".join(pieces)

    @cached_property
    def _library_decoder(self) -> Any:
        from tokenizers import Tokenizer

        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        return Tokenizer.from_str(orjson.dumps({"model": model, "decoder": self._decoder}).decode()).decoder
