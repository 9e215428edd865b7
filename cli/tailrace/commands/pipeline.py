"""`tailrace pipeline`."""

import argparse

from tailrace.options.parsing import add_options, read_options
from tailrace_pipeline.main import serve
from tailrace_runtime.service.lifecycle import run_service
from tailrace_runtime.service.settings import PipelineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, PipelineSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(PipelineSettings, args)
    return run_service("pipeline", settings, lambda service: serve(service, settings))
