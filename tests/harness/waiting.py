"""Waiting for conditions, and calling async code from tests of either kind."""

import asyncio
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

# Generous, because a busy machine must not fail a test. Only a failing test waits this long.
TIMEOUT = 120

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what="the condition", timeout=TIMEOUT, interval=0.05):
    """Calls `condition` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}")
        time.sleep(interval)
    return result


def wait_gone(processes, timeout=30):
    """Waits until each of these `psutil` processes has ended. A zombie counts as ended."""

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(alive, processes)), f"the end of {processes}", timeout)


def get(url, timeout=10):
    """The status and the text of a GET. The status is 0 if nothing answered."""
    try:
        with _DIRECT.open(url, timeout=timeout) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def block_on(coroutine):
    """Runs a coroutine on a thread of its own, because the caller's may have a running loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()
