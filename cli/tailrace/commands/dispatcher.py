"""`tailrace dispatcher`."""

import argparse

from tailrace.options.parsing import add_options, read_options
from tailrace_gateway.dispatcher_app import dispatch
from tailrace_runtime.service.lifecycle import run_service
from tailrace_runtime.service.settings import DispatcherSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, DispatcherSettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(DispatcherSettings, args)
    return run_service("dispatcher", settings, lambda service: dispatch(service, settings))
