"""Renders clean events as embeddings, scores or ranked documents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.types import WholeRenderer
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.job import unpack_floats
from tailrace_schemas.records.results import Head

_ITEMS_PER_PIECE = 32


class EmbeddingsRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        def item(index: int) -> dict[str, Any]:
            packed = _pooled(choices[index])
            vector = packed if self.head.view.get("base64") else unpack_floats(packed)
            return {"object": "embedding", "index": index, "embedding": vector}

        yield _opening(self.head, b"data")
        for start in range(0, len(choices), _ITEMS_PER_PIECE):
            items = [item(index) for index in range(len(choices))[start : start + _ITEMS_PER_PIECE]]
            yield (b"," if start else b"") + encode(items)[1:-1]
        yield b"]}"


class ScoreRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        items = [{"object": "score", "index": index, "score": score} for index, score in _scores(choices)]
        yield _opening(self.head, b"data") + encode(items)[1:] + b"}"


class RerankRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        documents, results = self.head.view.get("documents"), []
        best_first = sorted(_scores(choices), key=lambda pair: -pair[1])
        for index, score in best_first[: self.head.view.get("top_n") or None]:
            document = {"document": {"text": documents[index]}} if documents else {}
            results.append({"index": index, "relevance_score": score, **document})
        yield _opening(self.head, b"results") + encode(results)[1:] + b"}"


def _opening(head: Head, list_name: bytes) -> bytes:
    usage = {"prompt_tokens": head.prompt_tokens, "total_tokens": head.prompt_tokens}
    fields = {"id": head.id, "object": "list", "created": head.created, "model": head.model, "usage": usage}
    return b'%b,"%b":[' % (encode(fields)[:-1], list_name)


def _pooled(events: Iterable[Event]) -> str:
    return str(next(payload for _, kind, payload in events if kind == "pooled"))


def _scores(choices: Sequence[Iterable[Event]]) -> list[tuple[int, float]]:
    return [(index, unpack_floats(_pooled(events))[0]) for index, events in enumerate(choices)]
