"""`tailrace engine`."""

import argparse

from tailrace.options.parsing import add_options, read_options
from tailrace.options.vllm_flags import translate
from tailrace_agents.main import serve
from tailrace_agents.transport.crashes import CrashReporter
from tailrace_runtime.service.lifecycle import run_service
from tailrace_runtime.service.settings import EngineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, EngineSettings)


def translate_flags(words: list[str]) -> list[str]:
    return translate(words, [EngineSettings])


def run(args: argparse.Namespace) -> int:
    settings = read_options(EngineSettings, args)
    crash_reporter = CrashReporter(settings)
    try:
        return run_service("engine", settings, lambda service: serve(service, settings, crash_reporter))
    finally:
        crash_reporter.withdraw()
