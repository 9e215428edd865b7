"""Picks a subcommand. Only that one is imported, so that a gateway never loads what an engine needs."""

import argparse
import gc
import importlib
import os
import sys
from importlib.metadata import version
from types import ModuleType

from tailrace_runtime.errors import UserError

COMMANDS = {
    "up": "Run the whole stack on this machine.",
    "broker": "Run the embedded Apache Kafka alone.",
    "gateway": "Run one HTTP gateway.",
    "pipeline": "Run one Faust worker.",
    "engine": "Run one engine agent.",
    "dispatcher": "Run one dispatcher of queued work.",
    "batch": "Run a file of requests as a batch, and save the results.",
    "requests": "List a gateway's requests, or cancel one.",
    "teams": "List and manage teams, their keys and budgets, and print a bill.",
    "topics": "Print the topics and ACLs, or create the topics.",
    "parse": "Parse model text from JSON Lines, with no broker.",
    "record": "Save streams from the log to a file.",
    "replay": "Run a recording through today's parsers.",
    "metrics": "Follow, summarise or export the metrics topic.",
    "compare": "Compare two models on the requests that were mirrored from one to the other.",
    "erase": "Delete responses, files and batches by id, user or key.",
    "backup": "Save the database and the files to a file.",
    "restore": "Fill a database and a file store from a backup.",
    "adopt": "Make another database or file store the cluster's own.",
}
TAKE_VLLM_FLAGS = {"up", "engine"}


def _import_command(name: str) -> ModuleType:
    """Import with the GC off. Imports make no garbage, and collecting would slow a restart by a tenth."""
    gc.disable()
    try:
        return importlib.import_module(f"tailrace.commands.{name}")
    finally:
        gc.enable()


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="tailrace", description="An OpenAI-compatible LLM server whose token streams live in Kafka."
    )
    parser.add_argument("--version", action="version", version=f"tailrace {version('tailrace')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        epilog = "Every option is also an environment variable, TAILRACE_<OPTION>."
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.allow_abbrev = False
        if argv[:1] == [name]:
            module = _import_command(name)
            module.add_arguments(command)
    try:
        if argv[:1] and argv[0] in TAKE_VLLM_FLAGS:
            argv = [argv[0], *module.translate_flags(argv[1:])]
        args, unknown = parser.parse_known_args(argv)
        if unknown and args.command not in TAKE_VLLM_FLAGS:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        args.unknown = unknown
        return int(module.run(args))
    except UserError as error:
        print(f"tailrace {argv[0]}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
