"""Renders clean events as embeddings, scores, ranked documents, classes or moderation results."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from tailrace_gateway.api.common.wire import encode
from tailrace_gateway.types import WholeRenderer
from tailrace_schemas.records.clean import Event
from tailrace_schemas.records.job import unpack_floats
from tailrace_schemas.records.results import Head

_ITEMS_PER_PIECE = 32
# OpenAI's SDKs require these in every result.
_OPENAI_CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening", "illicit", "illicit/violent"),
    *("self-harm", "self-harm/instructions", "self-harm/intent", "sexual", "sexual/minors"),
    *("violence", "violence/graphic"),
)


class EmbeddingsRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        def item(index: int) -> dict[str, Any]:
            packed = _pooled(choices[index])
            vector = packed if self.head.view.get("base64") else unpack_floats(packed)
            return {"object": "embedding", "index": index, "embedding": vector}

        return _in_pieces(_opening(self.head, b"data"), map(item, range(len(choices))))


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


class ClassifyRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        def item(index: int) -> dict[str, Any]:
            probs = unpack_floats(_pooled(choices[index]))
            label = self.head.view["labels"][probs.index(max(probs))]
            return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

        return _in_pieces(_opening(self.head, b"data", completion_tokens=0), map(item, range(len(choices))))


class ModerationsRenderer(WholeRenderer):
    def whole(self, choices: Sequence[Iterable[Event]]) -> Iterator[bytes]:
        opening = encode({"id": self.head.id, "model": self.head.model})[:-1] + b',"results":['
        yield from _in_pieces(opening, iter(moderation_results(self.head, choices)))


def moderation_results(head: Head, choices: Sequence[Iterable[Event]]) -> list[dict[str, Any]]:
    """Return OpenAI's result for each text. A text's windows are consecutive choices."""
    rows = (unpack_floats(_pooled(events)) for events in choices)
    return [_moderation(head.view, list(islice(rows, count))) for count in head.view["windows"]]


def _moderation(view: dict[str, Any], windows: list[tuple[float, ...]]) -> dict[str, Any]:
    """Judge a text by its worst window: harm counts if it is anywhere, and harmlessness if everywhere."""
    labels, harmless = view["labels"], view["harmless_labels"]
    likeliest = [window.index(max(window)) for window in windows]
    scores, categories = dict.fromkeys(_OPENAI_CATEGORIES, 0.0), dict.fromkeys(_OPENAI_CATEGORIES, False)
    for index, label in enumerate(labels):
        worst = min if label in harmless else max
        scores[label] = worst(window[index] for window in windows)
        is_true = scores[label] >= 0.5 if view["is_multi_label"] else worst(top == index for top in likeliest)
        categories[label] = is_true
    applied: dict[str, list[str]] = {name: [] for name in _OPENAI_CATEGORIES}
    return {
        "flagged": any(categories[label] for label in labels if label not in harmless),
        "categories": categories,
        "category_scores": scores,
        "category_applied_input_types": applied | {label: ["text"] for label in labels},
    }


def _in_pieces(opening: bytes, items: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    yield opening
    comma = b""
    while some := list(islice(items, _ITEMS_PER_PIECE)):
        yield comma + encode(some)[1:-1]
        comma = b","
    yield b"]}"


def _opening(head: Head, list_name: bytes, **more_usage: int) -> bytes:
    usage = {"prompt_tokens": head.prompt_tokens, "total_tokens": head.prompt_tokens, **more_usage}
    fields = {"id": head.id, "object": "list", "created": head.created, "model": head.model, "usage": usage}
    return b'%b,"%b":[' % (encode(fields)[:-1], list_name)


def _pooled(events: Iterable[Event]) -> str:
    return str(next(payload for _, kind, payload in events if kind == "pooled"))


def _scores(choices: Sequence[Iterable[Event]]) -> list[tuple[int, float]]:
    return [(index, unpack_floats(_pooled(events))[0]) for index, events in enumerate(choices)]
