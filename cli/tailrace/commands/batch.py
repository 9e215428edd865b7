"""`tailrace batch`: uploads a file, waits for its batch, and saves the results."""

import argparse
import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any, get_args

from pydantic import Field
from tqdm import tqdm

from tailrace.batch_client import BatchClient
from tailrace.gateway_client import ClientSettings, connect
from tailrace.options.parsing import add_options, read_options
from tailrace_runtime.encoding.text import read_lines
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.batches import MAX_FILE_BYTES, Endpoint

POLL_S = 0.5
# The metadata key by which the command finds its batch again, from any machine.
DIGEST = "tailrace_input_sha256"
_ENDED = ("completed", "failed", "expired", "cancelled")
_DEFAULT_ENDPOINT = "/v1/chat/completions"


class BatchSettings(ClientSettings):
    endpoint: str | None = Field(
        default=None, description="The requests' route (default: the first `url` in the file)."
    )
    again: bool = Field(default=False, description="Make a new batch, even if this file already has one.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="JSON Lines, as for OpenAI's Batch API.")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="Results, one line per request."
    )
    add_options(parser, BatchSettings)


def run(args: argparse.Namespace) -> int:
    """Return 1 if any request has no answer."""
    settings = read_options(BatchSettings, args)
    if args.output.resolve() == args.file.resolve():
        raise UserError("The output would replace the input; name another with -o.")
    if args.output.is_dir() or not os.access(args.output.resolve().parent, os.W_OK):
        raise UserError(f"Cannot write {args.output}: it is a folder, or its folder is missing or read-only.")
    try:
        return asyncio.run(_run(settings, args.file, args.output))
    except KeyboardInterrupt:
        print("\nA batch that has been made goes on. Run the same command to join it.", file=sys.stderr)
        raise
    except OSError as error:
        raise UserError(f"Cannot use {error.filename or args.output}: {error.strerror}.") from None


async def _run(settings: BatchSettings, file: Path, output: Path) -> int:
    async with connect(settings) as gateway:
        client = BatchClient(gateway)
        batch = await _follow(client, await _join_or_create(client, settings, file))
        if batch["status"] == "failed":
            problems = [
                f"\n  {_where(file, one['line'])}: {one['message']}" for one in batch["errors"]["data"]
            ]
            raise UserError(f"The batch failed.{''.join(problems)}")
        file_ids = [batch[name] for name in ("output_file_id", "error_file_id") if batch[name]]
        await client.download(file_ids, output)
    counts = batch["request_counts"]
    summary = f"{counts['completed']} answered and {counts['failed']} not"
    print(f"{batch['status'].capitalize()}: {summary}, in {output}", file=sys.stderr)
    return 0 if counts["completed"] == counts["total"] else 1


async def _join_or_create(client: BatchClient, settings: BatchSettings, file: Path) -> dict[str, Any]:
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    endpoint = settings.endpoint or _first_url(file)
    if not settings.again:
        async for batch in client.batches():
            if (batch["metadata"] or {}).get(DIGEST) == digest and batch["endpoint"] == endpoint:
                if batch["status"] in ("failed", "expired", "cancelling", "cancelled"):
                    break
                print(
                    f"Joining {batch['id']}, which has this file. --again makes a new one.", file=sys.stderr
                )
                return batch
    batch = await client.create(await client.upload(file), endpoint, {DIGEST: digest})
    print(f"Created {batch['id']}", file=sys.stderr)
    return batch


def _first_url(file: Path) -> str:
    """Return the first line's `url`. Other problems with that line are left for the server to report."""
    try:
        with file.open("rb") as content:
            number, _, first = next(read_lines(content, MAX_FILE_BYTES), (None, 0, b""))
        url = str(json.loads(first or b"")["url"] or _DEFAULT_ENDPOINT)
    except (ValueError, LookupError, TypeError, RecursionError):
        return _DEFAULT_ENDPOINT
    if url not in (endpoints := get_args(Endpoint)):
        raise UserError(
            f"{_where(file, number)}: `url` is {url[:80]!r}, and must be one of {', '.join(endpoints)}."
        )
    return url


async def _follow(client: BatchClient, batch: dict[str, Any]) -> dict[str, Any]:
    # In a log, each redrawing of the bar would be another line.
    with tqdm(unit=" requests", mininterval=POLL_S if sys.stderr.isatty() else 10, miniters=0) as bar:
        while True:
            counts = batch["request_counts"]
            bar.total = counts["total"]
            bar.set_description(batch["status"], refresh=False)
            bar.update(counts["completed"] + counts["failed"] - bar.n)
            if batch["status"] in _ENDED:
                return batch
            await asyncio.sleep(POLL_S)
            batch = await client.batch(batch["id"])


def _where(file: Path, line: int | None) -> str:
    return f"{file}, line {line}" if line else str(file)
