"""The grammar of a whole turn: optional reasoning, then an answer or calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tailrace_agents.backends.base import Refusal
from tailrace_agents.grammar.calls import Calls, call_grammar
from tailrace_agents.grammar.json_strings import with_valid_strings
from tailrace_agents.grammar.nodes import (
    GAP,
    MAX_REPEATS,
    JsonValue,
    Node,
    Prose,
    Regex,
    Source,
    Tag,
    Unenforceable,
    check_pattern,
    check_repeats,
    either,
    optional,
    seq,
    unanchored,
)
from tailrace_agents.grammar.schemas import Check, Schema, simplify
from tailrace_runtime.formats import ReasoningFormat, ToolFormat, reasoning_in_force, tool_format
from tailrace_schemas.records.job import Constraint, Tool
from tailrace_schemas.records.model_card import ModelCard

T = TypeVar("T")

_ANY_ARGUMENTS = simplify({"type": "object"}, strict=True)


def compile_turn(constraint: Constraint, card: ModelCard, compile_node: Callable[[Node], T]) -> T:
    """Compile a turn's grammar. `compile_node` raises `Unenforceable` if its library refuses a node."""
    try:
        return _compile(constraint, card, compile_node)
    except RecursionError:
        raise Refusal("A schema or grammar is nested too deeply.") from None


def _compile(constraint: Constraint, card: ModelCard, compile_node: Callable[[Node], T]) -> T:
    subject = _answer_subject(constraint)
    with _refusing(*subject):
        answer = _answer(constraint)
    if not constraint.tools:
        if constraint.require_call:
            raise Refusal("A call is required, but there is no tool.", "tools")
        with _refusing(*subject):
            return compile_node(_turn(constraint, card, answer, None))
    if not card.tool_parser:
        raise Refusal("Tool calls cannot be enforced: the engine has no --tool-call-parser.", "tool_choice")

    row = tool_format(card.tool_parser)
    calls = {tool.name: _call(row, tool) for tool in constraint.tools}

    def compile_all() -> T:
        return compile_node(_turn(constraint, card, answer, Calls(row, calls, constraint.parallel_calls)))

    with suppress(Unenforceable):
        return compile_all()
    # Try the parts one by one, to name the faulty part or to drop keywords from a tool that is not strict.
    if answer is not None:
        with _refusing(*subject):
            compile_node(answer)
    for tool in constraint.tools:
        try:
            compile_node(calls[tool.name])
        except Unenforceable as error:
            if tool.strict:
                raise _refusal(*_tool_subject(tool), error) from None
            calls[tool.name] = _enforceable_call(row, tool, compile_node)
    with _refusing("The tools", "tools"):
        return compile_all()


def _enforceable_call(row: ToolFormat, tool: Tool, compile_node: Callable[[Node], object]) -> Node:
    """Drop each keyword that the library refuses, or the whole schema if it is still too large."""

    def check(value: Schema) -> None:
        # A format may write a value in its own way at the top, and as JSON further down.
        only_value = {"properties": {"v": value}, "required": ["v"], "additionalProperties": False}
        compile_node(seq(call_grammar(row, tool.name, _ANY_ARGUMENTS | only_value), JsonValue(value)))

    call = _call(row, tool, check)
    try:
        compile_node(call)
    except Unenforceable:
        return call_grammar(row, tool.name, _ANY_ARGUMENTS)
    return call


def _refusal(subject: str, param: str, error: Exception) -> Refusal:
    return Refusal(f"{subject} cannot be used: {str(error).rstrip('.')}.", param)


@contextmanager
def _refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except Unenforceable as error:
        raise _refusal(subject, param, error) from None


def _tool_subject(tool: Tool) -> tuple[str, str]:
    return f"The schema of the tool {tool.name!r}", "tools"


def _answer_subject(constraint: Constraint) -> tuple[str, str]:
    if constraint.json_schema is not None:
        return "The JSON schema", "response_format"
    kinds = ("structural_tag", "regex", "choice")
    kind = next((kind for kind in kinds if getattr(constraint, kind) is not None), "grammar")
    return f"The {kind.replace('_', ' ')}", "structured_outputs"


def _call(row: ToolFormat, tool: Tool, check: Check | None = None) -> Node:
    given = {"type": "object"} | (tool.parameters or {"properties": {}})
    if given["type"] != "object":
        given["allOf"] = [{"type": "object"}, *given.get("allOf", ())]
    with _refusing(*_tool_subject(tool)):
        schema = simplify(given, strict=tool.strict, check=check)
    try:
        return call_grammar(row, tool.name, schema)
    except Unenforceable as error:
        if tool.strict:
            raise _refusal(*_tool_subject(tool), error) from None
        return call_grammar(row, tool.name, _ANY_ARGUMENTS)


def _answer(constraint: Constraint) -> Node | None:
    """Return the answer's grammar, or None if the answer may be any text."""
    if len(constraint.demands) > 1:
        raise Refusal(
            "Give only one of a JSON schema, a regex, a choice and a grammar.", "structured_outputs"
        )
    check_pattern(constraint.regex or "")
    check_repeats(constraint.grammar or "")
    if constraint.json_schema is not None:
        return JsonValue(simplify(constraint.json_schema, strict=True))
    if constraint.structural_tag is not None:
        return Tag(_bounded(constraint.structural_tag))
    if constraint.regex is not None:
        pattern = unanchored(constraint.regex)
        return Regex(pattern) if pattern else ""
    if constraint.choice == [] or (constraint.grammar is not None and not constraint.grammar.strip()):
        raise Unenforceable("it is empty")
    if constraint.choice is not None:
        return either(*constraint.choice)
    return None if constraint.grammar is None else Source(constraint.grammar)


def _bounded(part: Any) -> Any:
    """Apply the usual limits on schemas and grammars to a part of a structural tag."""
    if isinstance(part, list):
        return [_bounded(each) for each in part]
    if not isinstance(part, dict):
        return part
    bounded = {}
    for key, value in part.items():
        if key in ("pattern", "grammar") and isinstance(value, str):
            check_pattern(value) if key == "pattern" else check_repeats(value)
        elif key in ("min", "max") and isinstance(value, int | float) and value > MAX_REPEATS:
            raise Unenforceable(f"it repeats something more than {MAX_REPEATS:,} times")
        if key == "json_schema" and isinstance(value, dict):
            simple = simplify(value, strict=True)
            # xgrammar's other styles write strings raw.
            bounded[key] = with_valid_strings(simple) if part.get("style", "json") == "json" else simple
        else:
            bounded[key] = _bounded(value)
    return bounded


def _turn(constraint: Constraint, card: ModelCard, answer: Node | None, calls: Calls | None) -> Node:
    row = reasoning_in_force(card.reasoning_parser, card.tool_parser) if constraint.chat else None
    if answer is None and calls is None:
        return Prose()
    if row and row.frames:
        return _framed(constraint, row, answer, calls)

    wrapper = (optional(row.answer_open), optional(row.answer_close)) if row else ("", "")
    options: list[Node] = []
    if calls and answer is None and not constraint.require_call:
        options.append(calls.amid_text())
    elif calls:
        # Kimi K3 writes an empty answer before its calls.
        options.append(seq(*wrapper, GAP, calls.alone()))
    if answer is not None and not constraint.require_call:
        options.append(seq(wrapper[0], answer, wrapper[1]))
    if row is None:
        return either(*options)

    closers = row.closers
    thought = either(
        *(Prose(closer, tuple(other for other in closers if other != closer)) for closer in closers)
    )
    reasoning: Node = ""
    if constraint.starts_in_reasoning:
        reasoning = seq(thought, GAP)
    elif constraint.may_reason:
        skipped = [closers[0]] if row.lone_close else []
        reasoning = optional(seq(GAP, either(seq(either(*row.openers), thought), *skipped), GAP))
    return seq(reasoning, either(*options))


def _framed(constraint: Constraint, row: ReasoningFormat, answer: Node | None, calls: Calls | None) -> Node:
    """Return the grammar of a turn whose parts are messages. `row.close` ends one and starts the next."""
    assert row.frames
    frames = row.frames
    end = next((marker for marker in frames.ends if row.close.startswith(marker)), row.close)
    # The parser takes a header inside a body for the start of the next message.
    framing = (frames.start, *frames.ends, *frames.bodies)
    body = Prose(end, tuple(marker for marker in framing if marker not in end))
    restart = row.close.removeprefix(end)
    in_answer = not (constraint.may_reason or constraint.starts_in_reasoning)
    header = "" if in_answer else row.answer_open

    options: list[Node] = [seq(row.close if in_answer else "", calls.alone())] if calls else []
    if not constraint.require_call:
        if answer is not None:
            options.append(seq(header, answer, optional(row.answer_close)))
        elif calls:
            then_calls = seq(body, optional(seq(restart, calls.alone())))
            options = options[in_answer:]  # The next option covers calls after an empty answer.
            options.append(seq(header, either(Prose(None, (frames.start, end, *frames.bodies)), then_calls)))
    if constraint.starts_in_reasoning:
        return seq(body, restart, either(*options))
    if in_answer:
        return either(*options)
    # A prompt whose messages have no role may leave the first one to the model.
    start = "" if frames.role else optional(frames.start)
    return seq(start, optional(seq(row.open, body, restart)), either(*options))
