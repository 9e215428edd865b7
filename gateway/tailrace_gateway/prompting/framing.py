"""The special tokens that a tokenizer puts around one text, or around a query and a document."""

from array import array
from typing import Any

from tailrace_schemas.records.job import TokenIds


class Framing:
    def __init__(self, reference: Any) -> None:
        """Infer the special tokens by encoding samples with the `tokenizers.Tokenizer`."""
        single = reference.encode("a")
        start, end = _span(single, 0)
        self.opening, self.closing = array("I", single.ids[:start]), array("I", single.ids[end:])

        pair = reference.encode("a", "b")
        (query_start, query_end), (document_start, document_end) = _span(pair, 0), _span(pair, 1)
        self._before = array("I", pair.ids[:query_start])
        self._between = array("I", pair.ids[query_end:document_start])
        self._after = array("I", pair.ids[document_end:])
        self.pair_length = len(self._before) + len(self._between) + len(self._after)
        # This offset is relative to the query's end. It is None if all tokens have the same type id.
        self._second_type_at = pair.type_ids.index(1) - query_end if 1 in pair.type_ids else None

    def pair(self, query: TokenIds, document: TokenIds) -> tuple[TokenIds, int]:
        """Return the pair's tokens, and the index of the first with type id 1, or the length if none has."""
        tokens = self._before + query + self._between + document + self._after
        if self._second_type_at is None:
            return tokens, len(tokens)
        return tokens, len(self._before) + len(query) + self._second_type_at


def _span(encoding: Any, text: int) -> tuple[int, int]:
    own = [position for position, number in enumerate(encoding.sequence_ids) if number == text]
    return (own[0], own[-1] + 1) if own else (len(encoding), len(encoding))
