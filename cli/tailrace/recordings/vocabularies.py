"""Joins the vocabularies of recorded streams, since loading one costs far more than playing a stream."""

from typing import Any

from tailrace.recordings.format import Recording
from tailrace_runtime.encoding.records import encode


class JoinedVocabularies:
    def __init__(self) -> None:
        self.subsets: list[dict[str, Any]] = []
        self._by_model: dict[bytes, list[int]] = {}

    def add(self, recording: Recording) -> int:
        """Add a recording, and return the index of its subset. A conflicting (edited) stream gets its own."""
        own = recording.vocabulary
        pieces, special = {str(token): piece for token, piece in own.pieces.items()}, set(own.special)
        indexes = self._by_model.setdefault(encode([recording.opened.model_hash, own.decoder, own.eos]), [])
        for index in indexes:
            joined = self.subsets[index]
            known = joined["pieces"]
            shared_special = {token for token in joined["special"] if token in own.pieces}
            if shared_special == {token for token in special if str(token) in known} and all(
                known.get(token, piece) == piece for token, piece in pieces.items()
            ):
                known.update(pieces)
                joined["special"] = sorted(special.union(joined["special"]))
                return index
        indexes.append(len(self.subsets))
        self.subsets.append({**own.model_dump(), "pieces": pieces})
        return indexes[-1]
