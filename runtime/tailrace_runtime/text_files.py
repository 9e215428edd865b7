"""Text files as people save them."""

import io
import json
from pathlib import Path
from typing import Any

import webencodings

from tailrace_runtime.errors import UserError


def read_text(path: Path) -> str:
    """UTF-8, or what a byte order mark says, with either kind of line ending."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return str(text).replace("\r\n", "\n")


def json_lines(file: Any) -> io.TextIOWrapper:
    """The text of a buffered binary file. A line with a byte that is not UTF-8 fails when it is encoded."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    # Only UTF-8 can carry a bad byte along.
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
