"""`tailrace engine`."""

import argparse

from tailrace.options import add_options, read_options
from tailrace.vllm_flags import translate
from tailrace_agents.main import serve
from tailrace_agents.obituary import Obituary
from tailrace_runtime.service import run_service
from tailrace_runtime.settings import EngineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, EngineSettings)


def translate_flags(words: list[str]) -> list[str]:
    return translate(words, [EngineSettings])


def run(args: argparse.Namespace) -> int:
    settings = read_options(EngineSettings, args)
    obituary = Obituary(settings)
    try:
        return run_service("engine", settings, lambda service: serve(service, settings, obituary))
    finally:
        obituary.withdraw()
