"""`tailrace replay`: runs recordings through the current parsers, in this process or in a live pipeline."""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tailrace.analytics.log import CREATION_OPTIONS, connect, scratch
from tailrace.analytics.output import count, print_stderr, say, write_stdout
from tailrace.options.parsing import add_options, flag, read_options
from tailrace.recordings.answers import answer, answer_lines, difference, facts, quote, sse
from tailrace.recordings.explain import explain
from tailrace.recordings.files import LoadedRecording, RecordingFiles
from tailrace.recordings.format import Recording
from tailrace.recordings.live import LivePlayer
from tailrace.recordings.player import Player, with_other_guards, with_vocabularies
from tailrace.storage import open_database
from tailrace_gateway.storage.stream_store import deleted_among
from tailrace_runtime.encoding.records import BadRecord, encode
from tailrace_runtime.errors import UserError
from tailrace_runtime.formats import reasoning_format, tool_format
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.kafka.topics import topics_of
from tailrace_runtime.service.settings import DatabaseSettings, Settings
from tailrace_schemas.records.clean import Event


class ReplayOptions(Settings):
    check: bool = Field(
        default=False, description="Show how answers differ from the recorded; exit 1 if any."
    )
    explain: bool = Field(default=False, description="Show, token by token, what was held back and why.")
    as_json: bool = Field(default=False, description="Print a line of JSON per stream, as `parse` does.")
    sse: bool = Field(default=False, description="Print the SSE. With --check, compare it event by event.")
    api: Literal["chat", "completions", "responses", "messages"] | None = Field(
        default=None, description="Print the SSE of this API, not of the client's own."
    )
    id: list[str] = Field(default=[], description="Play only the streams with these ids.")
    tool_call_parser: str | None = Field(default=None, description="Try this tool format, or `none`.")
    reasoning_parser: str | None = Field(default=None, description="Try this reasoning format, or `none`.")
    stop: list[str] = Field(default=[], description="Try these stop strings instead; '' for none.")
    guards_file: Path | None = Field(default=None, description="Try this file's output rules instead.")
    live: bool = Field(
        default=False, description="Play through a running pipeline. The flag --kafka implies it."
    )
    speed: float = Field(default=1, ge=0, description="With --kafka, factor on recorded pace; 0 is unpaced.")
    pipeline_wait: float = Field(default=30, gt=0, description="Seconds to wait for a pipeline's last event.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="A recording, a folder of them, or -.")
    json_help = ReplayOptions.model_fields["as_json"].description
    parser.add_argument("--json", dest="as_json", action="store_const", const=True, help=json_help)
    add_options(parser, ReplayOptions, DatabaseSettings, skip=("as_json", *CREATION_OPTIONS))


def run(args: argparse.Namespace) -> int:
    """Exit with 2 if a file is damaged, and otherwise with 1 if `--check` found a change."""
    options = read_options(ReplayOptions, args)
    # A `TAILRACE_KAFKA` that is set for the other commands must not make this one write to the log.
    live = options.live or args.kafka is not None
    _refuse_conflicts(options, live, args)
    files = RecordingFiles(args.files)
    printer, streams = Printer(options, files, live), _streams(files, options, _overrides(options))
    if live:
        asyncio.run(_play_live(read_options(DatabaseSettings, args), options, streams, files, printer))
    else:
        for (where, recording, _), vocabulary in with_vocabularies(streams, files):
            printer.play(where, Player(recording, vocabulary, asks=bool(options.guards_file)))
    if options.check:
        print_stderr(f"Checked {count(printer.streams, 'stream')}: {printer.changed or 'none'} changed.")
    if files.problems:
        raise UserError(
            f"{count(files.problems, 'problem')}; {count(printer.streams, 'intact stream')} played."
        )
    return 1 if printer.changed else 0


class Printer:
    def __init__(self, options: ReplayOptions, files: RecordingFiles, live: bool) -> None:
        self._options, self._files, self._live = options, files, live
        self._sse = options.sse or options.api is not None
        self.streams = self.changed = 0

    def play(self, where: str, player: Player) -> None:
        try:
            if self._options.explain:
                say("\n".join([self._title(where, player.recording), *explain(player)]))
                self.streams += 1
            else:
                self.show(where, player.recording, player.play())
        except BadRecord as error:
            self._files.report(where, error)
        else:
            if player.ran_out:
                print_stderr(f"{where}: the recorded tokens ran out, so the stream ends as at a token limit.")

    def show(self, where: str, recording: Recording, events: list[Event]) -> None:
        options = self._options
        try:
            if options.check:
                recorded, replayed = (self._compared(recording, some) for some in (recording.events, events))
                lines = difference(recorded, replayed, f"{where} ({recording.opened.id})")
                if lines:
                    self.changed += 1
                if options.as_json:
                    write_stdout(encode({**answer(recording, events), "changed": bool(lines)}) + b"\n")
                elif lines:
                    say("\n".join(lines))
            elif self._sse:
                write_stdout(sse(recording, events, options.api))
            elif options.as_json:
                write_stdout(encode(answer(recording, events)) + b"\n")
            else:
                say("\n".join([self._title(where, recording), *answer_lines(recording, events)]))
            self.streams += 1
        except BadRecord as error:
            self._files.report(where, error)

    def _title(self, where: str, recording: Recording) -> str:
        heading = f"# {recording.opened.id}, {recording.opened.model} ({where})"
        return f"\n{heading}" if self.streams else heading

    def _compared(self, recording: Recording, events: list[Event]) -> list[str]:
        if self._sse:
            return list(filter(None, sse(recording, events, self._options.api).decode().split("\n")))
        # Call ids derive from the stream's id, which a live replay changes.
        return facts(recording, events, call_ids=not self._live)


def _refuse_conflicts(options: ReplayOptions, live: bool, args: argparse.Namespace) -> None:
    as_sse = options.sse or options.api
    if options.explain and (options.check or options.as_json or as_sse or live):
        raise UserError("--explain goes with none of --check, --json, --sse, --api and --kafka.")
    if as_sse and options.as_json and not options.check:
        raise UserError("Choose --json or --sse.")
    if live and as_sse and options.check:
        raise UserError("A live replay has new ids and times, so its SSE cannot be checked; leave --sse out.")
    if args.speed is not None and not live:
        raise UserError("--speed needs --kafka: without it nothing waits.")


def _overrides(options: ReplayOptions) -> dict[str, Any]:
    """Return the changes that the options make to each stream's `Parsing`."""
    changes: dict[str, Any] = {}
    parsers = (
        ("tool_call_parser", "tool_parser", tool_format),
        ("reasoning_parser", "reasoning_parser", reasoning_format),
    )
    for option, field, find in parsers:
        if name := getattr(options, option):
            changes[field] = None if name.lower() == "none" else find(name).name
            # Print the option, since it may have come from a variable that was meant for an engine.
            print_stderr(f"Trying {flag(option)} {name}.")
    if "reasoning_parser" in changes and not changes["reasoning_parser"]:
        changes["starts_in_reasoning"] = False
    if options.stop:
        changes["stop"] = [stop for stop in options.stop if stop]
        print_stderr(f"Trying --stop {quote(changes['stop'])}.")
    return changes


def _streams(
    files: RecordingFiles, options: ReplayOptions, changes: dict[str, Any]
) -> Iterator[LoadedRecording]:
    wanted, missing = set(options.id), set(options.id)
    if rules := options.guards_file and read_guards(options.guards_file):
        print_stderr(f"Trying --guards-file {options.guards_file}.")
    for found in files:
        opened = found.recording.opened
        if not wanted or opened.id in wanted:
            missing.discard(opened.id)
            opened.parsing = opened.parsing.model_copy(update=changes)
            if rules:
                with_other_guards(found.recording, rules)
            yield found
    for stream_id in sorted(missing):
        files.report(stream_id, "no file has this stream")


async def _play_live(
    kafka: DatabaseSettings,
    options: ReplayOptions,
    streams: Iterator[LoadedRecording],
    files: RecordingFiles,
    printer: Printer,
) -> None:
    async with connect(kafka, topics_of("replay")) as cluster, open_database(kafka, cluster) as database:
        with scratch() as db:
            player = LivePlayer(cluster, db, options.speed, options.pipeline_wait)
            ids = player.load(streams, files, asks=bool(options.guards_file))
            # A live replay would put a deleted stream's text back into the log, under a new id.
            if deleted := await database.read(deleted_among, ids):
                print_stderr(f"Leaving out {count(len(deleted), 'deleted stream')}.")
                player.leave_out(deleted)
            await player.play(printer.show)
