"""Reads recordings a line at a time. Damaged lines and files are reported and skipped."""

import contextlib
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tailrace.analytics.output import print_stderr
from tailrace.recordings.format import FORMAT, VERSION, Recording
from tailrace_runtime.encoding.json_values import loads
from tailrace_runtime.encoding.records import BadRecord, validate
from tailrace_runtime.encoding.text import decode, read_lines

MAX_LINE = 256 << 20
SUFFIXES = (".jsonl", ".jsonl.gz")
MOST_REMARKS = 100


class LoadedRecording(NamedTuple):
    where: str
    recording: Recording
    size: int


class RecordingFiles:
    """Iterates over the recordings at some paths, each a file, a folder of files, or `-`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = paths
        self.problems = 0

    def report(self, where: str, problem: object) -> None:
        self.problems += 1
        if self.problems <= MOST_REMARKS:
            print_stderr(f"{where}: {str(problem).removesuffix('.')}.")

    def __iter__(self) -> Iterator[LoadedRecording]:
        for path in self._paths:
            if path == "-" or not Path(path).is_dir():
                yield from self._read(path)
                continue
            files = sorted(
                str(file)
                for file in Path(path).rglob("*")
                if file.name.lower().endswith(SUFFIXES) and not file.name.startswith(".")
            )
            if not files:
                self.report(path, "the folder has no .jsonl or .jsonl.gz file")
            for file in files:
                yield from self._read(file)

    def _read(self, path: str) -> Iterator[LoadedRecording]:
        number, blank = 0, True
        try:
            with _open(path) as file:
                for number, _, line in read_lines(file, MAX_LINE):
                    where, blank = f"{path}, line {number}", False
                    try:
                        found = LoadedRecording(where, _parse(line), len(line or b""))
                    except BadRecord as error:
                        self.report(where, error)
                    else:
                        yield found
            if blank:
                self.report(path, "the file holds no stream")
        except (EOFError, UnicodeError):
            self.report(f"{path}, line {number + 1}", "the file is cut off here")
        except (gzip.BadGzipFile, zlib.error) as error:
            self.report(f"{path}, line {number + 1}", f"the compressed data is damaged ({error})")
        except OSError as error:
            self.report(path, error.strerror)


@contextlib.contextmanager
def _open(path: str) -> Iterator[io.BufferedIOBase]:
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def _parse(line: bytes | None) -> Recording:
    if line is None:
        raise BadRecord(f"the line is longer than {MAX_LINE:,} bytes")
    try:
        # Files that were joined have a byte order mark where each began.
        value = loads(decode(line).encode())
    except UnicodeError:
        raise BadRecord("the line is not UTF-8") from None
    except json.JSONDecodeError as error:
        problem = "not JSON" if line.rstrip().endswith(b"}") else "cut off, or not JSON"
        raise BadRecord(f"the line is {problem} ({error.msg}, at column {error.pos + 1})") from None
    except ValueError as error:
        raise BadRecord(f"the line is not JSON ({error})") from None
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise BadRecord("the line is not a stream that `tailrace record` wrote")
    if value.get("v") != VERSION:
        raise BadRecord(f"the stream has version {value.get('v')!r:.20}, and this release reads {VERSION}")
    return validate(Recording, value)
