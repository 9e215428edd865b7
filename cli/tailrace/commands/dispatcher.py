"""`tailrace dispatcher`."""

import argparse

from tailrace.options import add_options, read_options
from tailrace_gateway.main import dispatch
from tailrace_runtime.service import run_service
from tailrace_runtime.settings import DispatcherSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, DispatcherSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(DispatcherSettings, args)
    return run_service("dispatcher", settings, lambda service: dispatch(service, settings))
