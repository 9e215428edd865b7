"""`tailrace pipeline`."""

import argparse

from tailrace.options import add_options, read_options
from tailrace_pipeline.worker import serve
from tailrace_runtime.service import run_service
from tailrace_runtime.settings import PipelineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, PipelineSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(PipelineSettings, args)
    return run_service("pipeline", settings, lambda service: serve(service, settings))
