"""CPU time per token of the text machines, for seven shapes of stream.

    python -m benchmarks.machines                     the working tree, at 4,000 and 400,000 tokens
    python -m benchmarks.machines --compare HEAD~1 .  two git revisions, in alternating order; . is the tree

Tokens are words and punctuation, and each marker is cut into several. The clock is the process's CPU time,
so that other work on the machine matters less. Short and long streams alternate, and the best round counts.
"""

import argparse
import gc
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tailrace_pipeline.text import TokenMachine, Vocabulary
from tailrace_schemas.records.job import Parsing, Tool

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("pipeline", "runtime", "schemas")
TOKEN = re.compile(r" ?[A-Za-z]+| ?[0-9]+|\s+|[^\sA-Za-z0-9]{1,2}")
PROSE = "The tide turns at four, and the ferry leaves soon after it if the wind allows.\n"
ROWS = [[1, 2], [30, 40]]
TOOL = Tool(name="note", parameters={"properties": {"text": {"type": "string"}, "rows": {"type": "array"}}})


@dataclass(frozen=True)
class Family:
    """In `call`, TEXT and ROWS stand for the two arguments. `undecided` is followed by endless whitespace."""

    tools: str
    reasoning: str
    call: str
    near_markers: str
    undecided: str
    separator: str = "\n"
    section: tuple[str, str] = ("", "")
    think: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    newline: str = "\\n"


FAMILIES = {
    "JSON envelope": Family(
        "hermes",
        "qwen3",
        '<tool_call>\n{"name": "note", "arguments": {"text": "TEXT", "rows": ROWS}}\n</tool_call>',
        "a <tool_cal b <tool_call> c < d ",
        "<tool_call>{",
    ),
    "header and JSON": Family(
        "kimi_k2",
        "kimi_k2",
        '<|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>{"text": "TEXT", "rows": ROWS}'
        "<|tool_call_end|>",
        "a <|tool_calls_sec b <|tool_calls_section_begin|> c < d ",
        "<|tool_calls_section_begin|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "tagged": Family(
        "qwen3_coder",
        "qwen3",
        "<tool_call>\n<function=note>\n<parameter=text>\nTEXT\n</parameter>\n"
        "<parameter=rows>\nROWS\n</parameter>\n</function>\n</tool_call>",
        "a <tool_cal b <tool_call> c <function d ",
        "<tool_call>",
        newline="\n",
    ),
    "literals": Family(
        "pythonic", "qwen3", 'note(text="TEXT", rows=ROWS)', "a [not b [note] c [3] d ", "[", ", ", ("[", "]")
    ),
    "frames": Family(
        "openai",
        "openai_gptoss",
        '<|channel|>commentary to=functions.note<|message|>{"text": "TEXT", "rows": ROWS}<|call|>',
        "a <|chan b <|en c < d ",
        "<|start|>",
        "<|start|>assistant",
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
    ),
}


def shapes(family: Family) -> dict[str, tuple[str, str, str]]:
    """For each shape: how the stream begins, the part that repeats, and how it ends."""
    opener, closer = family.section
    call = family.call.replace("ROWS", json.dumps(ROWS))
    before_text, after_text = call.split("TEXT")
    before_rows, after_rows = family.call.replace("TEXT", "a").split("ROWS")
    small = call.replace("TEXT", "The tide turns at four")
    return {
        "plain text": (family.answer, PROSE, ""),
        "near-markers": (family.answer, family.near_markers, ""),
        "ambiguous prefix": (family.answer + family.undecided, " ", "!"),
        "reasoning": (family.think[0], PROSE, family.think[1] + family.answer + "Done."),
        "one call": (opener + before_rows + "[", "[1, 2], ", "[]]" + after_rows + closer),
        "parallel calls": (opener, small + family.separator, small + closer),
        "huge argument": (opener + before_text, PROSE.replace("\n", family.newline), after_text + closer),
    }


def make_streams(shape: tuple[str, str, str], sizes: list[int]) -> tuple[Vocabulary, list[list[int]]]:
    begin, middle, end = (TOKEN.findall(text) for text in shape)
    ids = {piece: number for number, piece in enumerate(dict.fromkeys(begin + middle + end))}
    decoder = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "never"}
    vocabulary = Vocabulary(json.dumps({"model": {"vocab": ids}, "decoder": decoder}), [])
    return vocabulary, [[ids[p] for p in begin + middle * (size // len(middle)) + end] for size in sizes]


def cost(vocabulary: Vocabulary, parsing: Parsing, tokens: list[int], calls: bool) -> float:
    """Microseconds per token, with making and finishing the machine. Short streams are repeated."""
    repeats = max(1, 40_000 // len(tokens))
    gc.collect()
    start = time.process_time()
    for _ in range(repeats):
        machine = TokenMachine(vocabulary, parsing, "seed")
        feed = machine.feed
        for token in tokens:
            feed(token)
        machine.finish("stop")
    spent = time.process_time() - start
    assert bool(machine.tool_calls) == calls and not machine.malformed_calls
    return spent / repeats / len(tokens) * 1e6


def measure(sizes: list[int], rounds: int) -> dict[str, list[float]]:
    results = {}
    for name, family in FAMILIES.items():
        parsing = Parsing(tool_parser=family.tools, reasoning_parser=family.reasoning, tools=[TOOL])
        rows = [(shape, parts, parsing) for shape, parts in shapes(family).items()]
        for shape, parts, options in [*rows, ("plain text, parsers off", rows[0][1], Parsing())]:
            vocabulary, streams = make_streams(parts, sizes)
            calls = shape in ("one call", "parallel calls", "huge argument")
            costs = [[cost(vocabulary, options, tokens, calls) for tokens in streams] for _ in range(rounds)]
            results[f"{name}: {shape}"] = [min(column) for column in zip(*costs, strict=True)]
    return results


def report(results: dict[str, list[float]], sizes: list[int]) -> None:
    print(f"{'µs per token':42}{sizes[0]:>10,}{sizes[-1]:>10,}{'ratio':>8}")
    for name, costs in results.items():
        print(f"{name:42}{costs[0]:10.2f}{costs[-1]:10.2f}{costs[-1] / costs[0]:8.2f}")
    plain = [
        (results[f"{name}: plain text"], results[f"{name}: plain text, parsers off"]) for name in FAMILIES
    ]
    print(f"Worst ratio of long to short: {max(costs[-1] / costs[0] for costs in results.values()):.2f}")
    print(f"Most that parsers add to plain text: {max(on[-1] - off[-1] for on, off in plain):.2f} µs")


def check_out(revision: str, folder: Path) -> Path:
    if revision == ".":
        return ROOT
    archive = subprocess.run(["git", "archive", revision, *PACKAGES], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"Cannot read the revision {revision}.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def compare(revisions: list[str], size: int, rounds: int) -> None:
    runs: tuple[list[dict[str, list[float]]], ...] = [], []
    with tempfile.TemporaryDirectory() as scratch:
        trees = [check_out(revision, Path(scratch, str(side))) for side, revision in enumerate(revisions)]
        for order in itertools.islice(itertools.cycle([(0, 1), (1, 0)]), rounds):
            for side in order:
                path = os.pathsep.join(str(trees[side] / package) for package in PACKAGES)
                command = [sys.executable, "-P", __file__, "--json", "--rounds", "1", "--sizes", str(size)]
                output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})
                runs[side].append(json.loads(output))
    print(f"{'median µs per token':42}{revisions[0]:>10.9}{revisions[1]:>10.9}{'ratio':>8}")
    for name in runs[0][0]:
        old, new = (statistics.median(run[name][0] for run in side) for side in runs)
        print(f"{name:42}{old:10.2f}{new:10.2f}{new / old:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4_000, 400_000], metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compare", nargs=2, metavar="REVISION", help="at the first size")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.rounds < 1 or min(args.sizes) < 100:
        parser.error("use at least one round and 100 tokens")
    if args.compare:
        compare(args.compare, args.sizes[0], args.rounds)
    elif args.json:
        print(json.dumps(measure(args.sizes, args.rounds)))
    else:
        report(measure(args.sizes, args.rounds), args.sizes)


if __name__ == "__main__":
    main()
