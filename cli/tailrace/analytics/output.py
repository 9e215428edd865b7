"""Writes a command's results to standard output or a file, and its messages to standard error."""

import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tailrace_runtime.errors import UserError

# Characters that a terminal would act on, or that reorder the text around them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def write_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def say(text: str) -> None:
    write_stdout(printable(text).encode() + b"\n")


def print_stderr(text: str) -> None:
    print(printable(text), file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


@contextlib.contextmanager
def replacing(path: Path | None) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete. None and `-` mean standard output."""
    if path is None or str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    target = Path(os.path.realpath(path))
    draft = target.parent / f".tailrace-{secrets.token_hex(6)}.tmp"
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                yield device
            return
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
