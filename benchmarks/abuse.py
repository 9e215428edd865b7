"""Measures what one abusive caller costs 64 ordinary streams of another key, and the gateway.

    python -m benchmarks.abuse [NAME ...]

Each abuse gets a new gateway. `first` is the most CPU time that the gateway used before an ordinary
stream's first event, and `between` the most between two. `growth` is the peak resident memory of the
gateway and its helper processes, over what it had before. Exits with 1 if an ordinary stream fails, or a
figure is over its limit.
"""

import argparse
import asyncio
import multiprocessing
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from tests.harness import Broker, Stack, wait_for
from tests.harness.calls import CHAT, chat, content, session
from tests.harness.models import make_script_model
from tests.harness.processes import peak_mb
from tests.integration.limits import abuses
from tests.system.faults.audit import gauge

MOST_WAIT_S = 0.25
MOST_GROWTH_MB = 300
STREAMS = 64
TEXT = " ".join(["river"] * 100)
ABUSES = {
    abuse.__name__: abuse
    for abuse in (
        abuses.slow_regex,
        abuses.huge_regex,
        abuses.millions_of_lists,
        abuses.millions_of_lists_in_arguments,
        abuses.huge_logit_bias,
        abuses.most_messages,
        abuses.most_token_ids,
        abuses.wide_answer,
        abuses.wide_stream_that_is_not_read,
        abuses.readers_of_a_finished_stream,
        abuses.two_wide_requests,
        abuses.unfinished_uploads,
        abuses.nearly_finished_uploads,
        abuses.readers_of_a_running_stream,
        abuses.ballast_in_engine_options,
        abuses.ballast_in_a_hidden_tool,
    )
}
ABUSES["ballast_of_an_unlimited_key"] = partial(abuses.ballast_in_a_hidden_tool, name="unlimited")
# For how long an abuse keeps what it has opened.
HOLD_S = {"wide_stream_that_is_not_read": 55}


async def ordinary_streams(url, pid, running, stop):
    """Each follows the last at once. Returns how many ended and failed, and the two longest waits."""
    gateway, outcomes, firsts, betweens = psutil.Process(pid), [], [0.0], [0.0]

    def cpu_s():
        times = gateway.cpu_times()
        return times.user + times.system

    async def one_after_another(client, number):
        await asyncio.sleep(number * 0.03)
        while not stop.is_set():
            heard_at, sse = cpu_s(), b""
            async with client.post(CHAT, json=chat(text=TEXT, step_ms=20, stream=True)) as response:
                async for data in response.content.iter_any():
                    before, heard_at = heard_at, cpu_s()
                    if running.is_set():
                        (betweens if sse else firsts).append(heard_at - before)
                    sse += data
            outcomes.append(response.status == 200 and content(sse) == TEXT)
            if len(outcomes) == STREAMS:
                running.set()

    async with session(url, "sk-polite") as client:
        await asyncio.gather(*(one_after_another(client, number) for number in range(STREAMS)))
    return len(outcomes), outcomes.count(False), max(firsts), max(betweens)


def report_on_ordinary_streams(results, *arguments):
    results.put(asyncio.run(ordinary_streams(*arguments)))


async def commit(abuse, gateway, hold_s):
    """Returns the statuses, and the most memory that the gateway's helpers had."""
    helpers_mb = 0

    async def watch_helpers():
        nonlocal helpers_mb
        while True:
            with suppress(psutil.Error):
                helpers = [one for one in gateway.descendants() if "anyio.to_process" in one.cmdline()]
                helpers_mb = max(helpers_mb, sum(peak_mb(helper.pid) for helper in helpers))
            await asyncio.sleep(0.05)

    watching = asyncio.create_task(watch_helpers())
    async with abuses.Abuser(gateway) as abuser:
        statuses = await abuse(abuser)
        await asyncio.sleep(hold_s)
    watching.cancel()
    return statuses, helpers_mb


def measure(stack, name):
    gateway, context = stack.gateways[0], multiprocessing.get_context("spawn")
    gateway.terminate()
    gateway.restart()
    stack.wait_ready()
    wait_for(lambda: not gauge(stack.engines[0], "tailrace_engine_choices"), "the engine to be idle")
    # In a process of their own, so that making and reading the abuse does not delay them.
    running, stop, results = context.Event(), context.Event(), context.Queue()
    others = context.Process(
        target=report_on_ordinary_streams,
        args=(results, gateway.url, gateway.pid, running, stop),
        daemon=True,
    )
    others.start()
    assert running.wait(60), "The ordinary streams did not start"
    # Resets the peak to what is resident now.
    Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")
    before_mb = peak_mb(gateway.pid)
    statuses, helpers_mb = asyncio.run(commit(ABUSES[name], gateway, HOLD_S.get(name, 3)))
    stop.set()
    streams, failed, first_s, between_s = results.get(timeout=120)
    growth_mb = peak_mb(gateway.pid) - before_mb + helpers_mb
    got = ", ".join(f"{count} × {status or 'none'}" for status, count in abuses.tally(statuses).items())
    costs = f"{first_s:6.2f} s {between_s:6.2f} s {growth_mb:6.0f} MB"
    print(f"{name:32} {got:24} {streams:7} {failed:6} {costs}", flush=True)
    return not failed and max(first_s, between_s) <= MOST_WAIT_S and growth_mb < MOST_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="\n".join(ABUSES))
    names = parser.parse_args().names or list(ABUSES)
    if unknown := set(names) - set(ABUSES):
        parser.error(f"no abuse is called {', '.join(sorted(unknown))}")
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder, "broker")) as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        abuses.add_services(stack, make_script_model(Path(folder, "model")))
        stack.wait_ready()
        print(f"{'abuse':32} {'its answers':24} streams failed    first  between    growth")
        within_limits = [measure(stack, name) for name in names]
    return 0 if all(within_limits) else 1


if __name__ == "__main__":
    sys.exit(main())
