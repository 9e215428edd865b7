"""lm-eval scores a small task through Tailrace, and with its own `hf` back end: `pip install "lm-eval[api]"`.

    python -m tests.clients.scoring

Exits with 1 if a log-likelihood differs by more than 0.001.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval

from tests.harness import Broker, Stack
from tests.harness.models import SMALL_MODEL

QUESTIONS = {
    "The capital of France is": ["Paris", "a kind of cheese", "Rome"],
    "A water wheel is turned by": ["flowing water", "the moon", "silence"],
    "Bread is made from": ["flour and water", "sand", "copper wire"],
    "Two plus two is": ["four", "nineteen", "a river"],
}


def task(folder):
    rows = [{"question": question, "answers": answers} for question, answers in QUESTIONS.items()]
    (data := folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "task": "mill",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def scores(folder, back_end, arguments, **options):
    """The accuracy, and for each answer its log-likelihood and whether it is the greedy one."""
    result = lm_eval.simple_evaluate(back_end, arguments, tasks=[task(folder)], bootstrap_iters=0, **options)
    answers = [answer for sample in result["samples"]["mill"] for answer in sample["filtered_resps"]]
    return result["results"]["mill"]["acc,none"], answers


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        Broker(folder := Path(name)) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        stack.add_engine("--engine", "transformers", "--model", SMALL_MODEL, "--dtype", "float32")
        stack.add_pipeline(), stack.add_gateway()
        accuracy, expected = scores(folder, "hf", f"pretrained={SMALL_MODEL},dtype=float32", device="cpu")
        server = f"base_url={stack.wait_ready().url}/v1/completions,tokenizer_backend=remote"
        ours, found = scores(folder, "local-completions", f"model={SMALL_MODEL},{server}")
    difference = max(abs(one[0] - other[0]) for one, other in zip(found, expected, strict=True))
    is_same = [one[1] for one in found] == [one[1] for one in expected] and ours == accuracy
    print(
        f"Accuracy {ours} against {accuracy}; {len(found)} log-likelihoods differ by {difference:.6f} at most"
    )
    return not (is_same and difference <= 0.001)


if __name__ == "__main__":
    sys.exit(main())
