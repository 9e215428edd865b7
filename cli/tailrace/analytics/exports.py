"""Writes rows as JSON Lines, CSV or Parquet."""

import csv
import importlib.util
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, get_args

from tailrace.analytics.selection import Row
from tailrace_runtime.encoding.records import encode
from tailrace_runtime.errors import UserError
from tailrace_schemas.records.metrics import RequestMetrics

ROW_GROUP = 20_000
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".parquet": "parquet"}
# Some spreadsheets also start a new cell after a semicolon or a tab.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])""")


def _plain_type(annotation: Any) -> type:
    first = next(iter(get_args(annotation)), annotation)
    return first if isinstance(first, type) else type(first)


RECORD_COLUMNS = {name: _plain_type(field.annotation) for name, field in RequestMetrics.model_fields.items()}


def choose_format(named: str | None, output: Path | None) -> str:
    if not named and output and str(output) != "-" and not (named := _SUFFIXES.get(output.suffix.lower())):
        raise UserError(f"The name {output} does not end in .jsonl, .csv or .parquet, so give --format.")
    if named == "parquet" and not importlib.util.find_spec("pyarrow"):
        raise UserError("Parquet needs pyarrow, which the extra `tailrace[parquet]` installs.")
    return named or "table"


def export(rows: Iterable[Row], columns: dict[str, type], kind: str, file: BinaryIO) -> None:
    if kind == "parquet":
        _write_parquet(iter(rows), columns, file)
    else:
        file.writelines(chain([header(columns, kind)], (line(row, kind) for row in rows)))


def header(columns: Iterable[str], kind: str) -> bytes:
    return _csv_line(columns) if kind == "csv" else b""


def line(row: Row, kind: str) -> bytes:
    return _csv_line(row.values()) if kind == "csv" else encode(row) + b"\n"


def _flat(value: Any) -> Any:
    """Return an object as JSON text, for a format that has only columns."""
    return encode(value).decode() if isinstance(value, dict) else value


def _csv_line(values: Iterable[Any]) -> bytes:
    """Encode a CSV row. An apostrophe keeps a spreadsheet from running a client's text as a formula."""
    text = io.StringIO()
    cells = map(_flat, values)
    csv.writer(text).writerow(_FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue().encode()


def _write_parquet(rows: Iterator[Row], columns: dict[str, type], file: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    types = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
    schema = pyarrow.schema([(name, types[kind]) for name, kind in columns.items()])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := [{name: _flat(row[name]) for name in row} for row in islice(rows, ROW_GROUP)]:
            writer.write_table(pyarrow.Table.from_pylist(group, schema))
