"""`tailrace gateway`."""

import argparse

from tailrace.local.gateway_workers import run_workers
from tailrace.options.parsing import add_options, read_options
from tailrace_gateway.app import serve
from tailrace_runtime.service.lifecycle import run_service
from tailrace_runtime.service.settings import GatewaySettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, GatewaySettings)


def run(args: argparse.Namespace) -> int:
    settings = read_options(GatewaySettings, args)
    if settings.workers > 1:
        return run_workers(settings)
    return run_service("gateway", settings, lambda service: serve(service, settings))
