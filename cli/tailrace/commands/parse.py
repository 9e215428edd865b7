"""`tailrace parse`: parses model text with the pipeline's own parsers, and prints the answer."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from tailrace.analytics.output import write_stdout
from tailrace.options.parsing import add_options, read_options
from tailrace.recordings.verdicts import ask_now
from tailrace_pipeline.text import parse_text
from tailrace_pipeline.text.result import parse_guarded_text
from tailrace_runtime.encoding.json_values import well_formed
from tailrace_runtime.encoding.text import read_lines
from tailrace_runtime.errors import UserError
from tailrace_runtime.guards.file import read_guards
from tailrace_runtime.guards.rule_set import RuleSet
from tailrace_runtime.service.settings import Settings
from tailrace_runtime.stages.chain import Chain
from tailrace_schemas.base import Model
from tailrace_schemas.records.guards import Guarding
from tailrace_schemas.records.job import Parsing, Tool

MAX_LINE = 64 << 20


class LineRequest(Model):
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    response_format: dict[str, Any] | None = None


class Line(Model):
    chunks: list[Any] = Field(strict=True)
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    starts_in_reasoning: bool | None = None
    finish: Literal["stop", "length", "abort", "tool_calls"] | None = None
    request: LineRequest | None = None

    def parsing(self) -> Parsing:
        request = self.request or LineRequest()
        choice = request.tool_choice
        tools = [] if choice == "none" else request.tools or []
        named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
        return Parsing(
            tool_parser=self.tool_parser,
            reasoning_parser=self.reasoning_parser,
            starts_in_reasoning=bool(self.starts_in_reasoning),
            tools=[_tool(tool.get("function", tool)) for tool in tools],
            tool_choice="named" if named else "auto",
            parallel_tool_calls=request.parallel_tool_calls is not False,
            stop=[request.stop] if isinstance(request.stop, str) else request.stop or [],
            include_stop_str_in_output=bool(request.include_stop_str_in_output),
        )

    def chain(self, rules: RuleSet) -> Chain:
        shape = (self.request and self.request.response_format) or {}
        names = [rule.name for rule in rules.for_trial().rules]
        is_json = shape.get("type") in ("json_object", "json_schema")
        return Chain(rules.stages(Guarding(rules=names, json_content=is_json)))


class ParseOptions(Settings):
    guards_file: Path | None = Field(default=None, description="Also apply this file's output rules.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ParseOptions)
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help='JSON Lines, each like {"tool_parser": "hermes", "chunks": ["model text"], "request": {}}. '
        "Standard input by default, or for -.",
    )


def run(args: argparse.Namespace) -> int:
    """Print one result per input line. A line that cannot be parsed gets an error, and parsing goes on."""
    any_parsed, guards_file = False, read_options(ParseOptions, args).guards_file
    rules = read_guards(guards_file) if guards_file else None
    for path in args.files or ["-"]:
        for line in _lines(path):
            result = answer(line, rules)
            if "error" not in result:
                any_parsed = True
            text = json.dumps(result, ensure_ascii=False)
            # A lone surrogate has no UTF-8 form, and its backslash escape is also valid JSON.
            write_stdout(text.encode(errors="backslashreplace") + b"\n")
    if not any_parsed:
        raise UserError('No line could be read. Each must be a JSON object with "chunks".')
    return 0


def answer(text: str, rules: RuleSet | None = None) -> dict[str, Any]:
    try:
        given = json.loads(text.encode())
        if not isinstance(given, dict):
            return {"error": 'A line must be a JSON object with "chunks".'}
        line = Line.model_validate(given)
        if not all(isinstance(chunk, str) for chunk in line.chunks):
            return {"error": "chunks: Input should be a list of strings."}
        finish = "stop" if line.finish is None or line.finish == "tool_calls" else line.finish
        if rules is None:
            return parse_text(line.parsing(), line.chunks, finish)
        return parse_guarded_text(
            line.parsing(), map(well_formed, line.chunks), finish, line.chain(rules), ask_now
        )
    except ValidationError as error:
        problem = error.errors()[0]
        return {"error": f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}."}
    except UnicodeError:
        return {"error": "The line is not UTF-8."}
    except (ValueError, RecursionError) as error:
        return {"error": f"The line is not JSON: {error}."}
    except UserError as error:
        return {"error": str(error)}


def _tool(function: Any) -> Tool:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("request.tools: Every tool needs a name.")
    return Tool(name=function["name"], parameters=function.get("parameters") or function.get("input_schema"))


def _lines(path: str) -> Iterator[str]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            for line in read_lines(file, MAX_LINE):
                if line.text is None:
                    raise UserError(f"{path}: a line is longer than {MAX_LINE:,} bytes.")
                yield line.text.decode(errors="surrogateescape")
    except UnicodeError:
        raise UserError(f"{path} is not text.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
