"""Ports that stay free while a test stops and restarts the process that listens on them."""

import itertools
import os
import random
import socket
from contextlib import suppress

# Outgoing connections get ports from 32768 up. Each pytest worker has its own share of the lower ones.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OURS = range(10_000 + _WORKER, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
# In a random order, so that two runs on one machine seldom meet.
_PORTS = itertools.cycle(random.SystemRandom().sample(_OURS, len(_OURS)))


def free_port():
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port := next(_PORTS)))
            return port
