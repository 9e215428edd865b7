"""aiperf's throughput from Tailrace's `vllm` engine, beside that from `vllm serve` with the same options.

    python -m benchmarks.vllm_serve --aiperf PATH [--gpu] [--model NAME] [--rounds 6]

Install aiperf (0.13) in an environment of its own. Both servers stay up, and take turns. It also checks that
aiperf met no error, and that its token counts are those of the metrics topic.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tailrace_runtime.service.settings import DEFAULT_MODEL
from tests.harness import Broker, Process, Stack, get, wait_for
from tests.harness.ports import free_port
from tests.integration.engines import cpu_vllm


def profile(options, url, tokenizer, folder, seed):
    command = [
        *(options.aiperf, "profile", "--url", url, "--model", "m", "--tokenizer", tokenizer),
        *("--endpoint-type", "chat", "--streaming", "--use-server-token-count", "--ui-type", "none"),
        *("--concurrency", options.concurrency, "--request-count", options.requests, "--random-seed", seed),
        *("--isl", 32, "--osl", options.tokens, "--extra-inputs", "ignore_eos:true"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", folder),
    ]
    run = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=900)
    if run.returncode:
        sys.exit(f"aiperf failed:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    assert not report.get("error_summary") and report["request_count"]["avg"] == options.requests, report
    return report


def check_counts(stack, report, earlier, requests):
    wait_for(lambda: len(stack.values("metrics")) == earlier + requests)
    records = stack.values("metrics")[earlier:]
    for theirs, ours in (("total_isl", "prompt_tokens"), ("total_osl", "completion_tokens")):
        assert report[theirs]["avg"] == sum(record[ours] for record in records), theirs


def compare(options, folder):
    environment = {} if options.gpu else cpu_vllm.ENVIRONMENT
    machine = (
        ["--gpu-memory-utilization", "0.4"] if options.gpu else [*cpu_vllm.FLAGS, "--dtype", cpu_vllm.DTYPE]
    )
    flags = [*machine, "--served-model-name", "m", "--max-model-len", cpu_vllm.CONTEXT]
    tokenizer = snapshot_download(options.model, allow_patterns=["*.json", "merges.txt"])
    port, vllm = free_port(), Path(sys.executable).with_name("vllm")
    command = [vllm, "serve", options.model, "--host", "127.0.0.1", "--port", port, *flags]
    with (
        Process(command, folder / "vllm.log", environment) as plain,
        Broker(folder / "kafka") as broker,
        Stack(broker.wait_ready(), folder) as stack,
    ):
        stack.add_engine("--engine", "vllm", "--model", options.model, *flags, env=environment)
        stack.add_pipeline()
        stack.add_gateway()
        urls = {"tailrace": stack.wait_ready(cpu_vllm.START_SECONDS).url, "vllm": f"http://127.0.0.1:{port}"}
        plain.wait_until(lambda: get(f"{urls['vllm']}/health")[0] == 200, timeout=cpu_vllm.START_SECONDS)
        rates = {name: [] for name in urls}
        for turn in range(options.rounds):
            for name in sorted(urls, reverse=bool(turn % 2)):
                report = profile(options, urls[name], tokenizer, folder / f"{name}-{turn}", turn)
                if name == "tailrace":
                    check_counts(stack, report, turn * options.requests, options.requests)
                rates[name].append(report["output_token_throughput"]["avg"])
                print(f"{name}: {rates[name][-1]:.1f} tokens/s", flush=True)
    # The machine's speed drifts, so each run is compared with its neighbour.
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    print(f"Tailrace has {ratio:.1%} of the throughput, no errors, and the metrics topic's token counts.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--aiperf", default="aiperf")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gpu", action="store_true", help="otherwise vLLM runs on the CPU, as in the tests")
    for name, default in (("rounds", 6), ("concurrency", 8), ("requests", 8), ("tokens", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(options, Path(scratch))


if __name__ == "__main__":
    main()
