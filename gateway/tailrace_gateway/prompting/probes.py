"""Finds a template's dialect by rendering small conversations and looking for their words in the result."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.budget import Budget
from tailrace_gateway.prompting.conversation import Message, Tool
from tailrace_gateway.prompting.history import Dialect, template_input
from tailrace_gateway.prompting.template import ChatTemplate

_WORD = re.compile(r"zq[a-z]+")
# This matches a Python value that reached the prompt through `str`, or JSON that was encoded twice.
_GARBLED = re.compile(r"""'zqkey':|\\"zqkey|'role':|type['"]: ['"](text|thinking|thoughts)""")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan", "parts", "blocks")
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def _say(role: str, word: str) -> Message:
    return {"role": role, "content": word and f"zq{word}"}


def _calls(*words: str, **fields: str) -> list[Message]:
    """Return an assistant message with one call for each word, followed by the calls' results."""
    functions = {word: {"name": "lookup", "arguments": {"zqkey": f"zqvalue{word}"}} for word in words}
    calls = [{"id": f"call_{word}", "function": function} for word, function in functions.items()]
    results = [_say("tool", f"result{word}") | {"tool_call_id": f"call_{word}"} for word in words]
    return [{"role": "assistant", "tool_calls": calls, **fields}, *results]


def _tool(**function: Any) -> list[Tool]:
    return [{"type": "function", "function": {"name": "lookup", **function}}]


_SCHEMA = {"type": "object", "properties": {"zqkey": {"type": "string", "description": "A key."}}}
_TOOLS = _tool(description="Looks up.", parameters=_SCHEMA | {"required": ["zqkey"]})
_SYSTEM, _LATE_SYSTEM = _say("system", "rules"), _say("system", "reminder")
_DEVELOPER, _LATE_DEVELOPER = _say("developer", "policy"), _say("developer", "update")
_ASK, _ANSWER, _AGAIN = _say("user", "question"), _say("assistant", "answer"), _say("user", "again")
_ROUND = [_ASK, *_calls("a")]


class _Prober:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.dialect = Dialect()

    def render(self, dialect: Dialect, messages: list[Message], tools: list[Tool], **kwargs: Any) -> str:
        """Render a conversation, or return an empty string if the template rejects it."""
        with suppress(ApiError):
            variables = template_input(messages, tools, dialect, Budget()) | {"add_generation_prompt": True}
            return self.template.render_within(Budget(), variables | kwargs)
        return ""

    def shows(self, dialect: Dialect, messages: list[Message], tools: list[Tool]) -> bool:
        # Many templates show reasoning only while thinking is on.
        text = self.render(dialect, messages, tools, **_THINKING_ON)
        words = set(_WORD.findall(json.dumps(messages)))
        return words <= set(_WORD.findall(text)) and not _GARBLED.search(text)

    def adopt(
        self, options: Iterable[dict[str, Any]], *histories: list[Message], tools: bool = False
    ) -> bool:
        """Apply the first option with which the template shows every history in full."""
        for option in options:
            dialect = replace(self.dialect, **option)
            if all(self.shows(dialect, history, _TOOLS if tools else []) for history in histories):
                self.dialect = dialect
                return True
        return False

    def allow(self, ability: str, *histories: list[Message], tools: bool = False) -> None:
        self.adopt([{ability: True}], *histories, tools=tools)

    def find_basics(self) -> None:
        options = (
            {"content_as_parts": parts, "tools_always": tools, "reasoning_always": reasoning}
            for parts in (False, True)
            for tools in (False, True)
            for reasoning in (False, True)
        )
        self.adopt(options, [_ASK, _ANSWER, _AGAIN])
        self.adopt(_each("empty_answer", "", " "), [_ASK, _say("assistant", ""), _AGAIN])
        self.allow("system", [_SYSTEM, _ASK])
        self.allow("repeated_roles", [_ASK, _AGAIN, _ANSWER, _say("assistant", "more"), _say("user", "last")])

    def find_tools(self, tool_parser: str | None, call_ids: str) -> None:
        shown = replace(self.dialect, tools=True)
        if "zqkey" in self.render(shown, [_SYSTEM, _ASK], _TOOLS):
            shown = replace(shown, tools_need_system="zqkey" not in self.render(shown, [_ASK], _TOOLS))
            self.dialect = shown
            bare = self.render(replace(shown, bare_tools=True), [_ASK], _tool())
            whole = self.render(shown, [_ASK], _tool())
            if "lookup" in bare and bare.count("None") == whole.count("None"):
                self.dialect = replace(shown, bare_tools=True)
        elif tool_parser in (None, "hermes"):
            return
        options = (
            {"calls": calls, "call_ids": ids, "content_beside_calls": content, "tool_role": True}
            for calls in ("object", "string")
            for ids in (call_ids, "mistral")
            for content in ("", None)
        )
        if self.adopt(options, _ROUND, [*_ROUND, _ANSWER, _AGAIN], tools=True):
            self.find_call_layout()
        elif self.dialect.tools:
            self.allow("tool_role", _ROUND, tools=True)
        if tool_parser == "granite":
            self.dialect = replace(self.dialect, array_opener="<|tool_call|>")

    def find_call_layout(self) -> None:
        # Some templates write an extra empty turn unless the content is null.
        null = replace(self.dialect, content_beside_calls=None)
        if 0 < len(self.render(null, _ROUND, _TOOLS)) < len(self.render(self.dialect, _ROUND, _TOOLS)):
            self.adopt([{"content_beside_calls": None}], _ROUND, [*_ROUND, _ANSWER, _AGAIN], tools=True)
        self.allow("calls_without_tools", _ROUND)
        self.allow("parallel_calls", [_ASK, *_calls("a", "b")], tools=True)
        self.allow("user_after_result", [*_ROUND, _AGAIN], tools=True)
        self.adopt(_each("ends_with_calls", True, False), _ROUND[:2], tools=True)
        with_text = [_ASK, *_calls("a", content="zqaside")]
        options = _each("text_beside_calls", "same", "before", "result")
        self.adopt(options, with_text, [*with_text, _ANSWER, _AGAIN], tools=True)
        if not self.dialect.tools:
            self.find_call_example()

    def find_call_example(self) -> None:
        """For a template that ignores `tools`, extract its own call format, which the parser expects."""
        function = {"name": "FUNCTION_NAME", "arguments": {"ARGUMENT": "VALUE"}}
        call = {"role": "assistant", "tool_calls": [{"function": function}]}
        plain, calling = (
            self.render(self.dialect, [_ASK, message], [], add_generation_prompt=False)
            for message in (_ANSWER, call)
        )
        before, _, after = plain.partition(_ANSWER["content"])
        if calling.startswith(before) and "FUNCTION_NAME" in calling:
            self.dialect = replace(self.dialect, call_example=calling[len(before) :].removesuffix(after))

    def find_roles(self) -> None:
        self.allow("opens_without_user", [_SYSTEM, _ANSWER, _ASK], [_SYSTEM], tools=True)
        if not self.dialect.system:
            return
        if not self.shows(self.dialect, [_SYSTEM, _ASK, _ANSWER], []):
            self.dialect = replace(self.dialect, system_needs_user_last=True)
        self.allow("several_systems", [_SYSTEM, _LATE_SYSTEM, _ASK], tools=True)
        late = [_ASK, _ANSWER, _LATE_SYSTEM, _AGAIN]
        self.allow("late_system", late, [_SYSTEM, *late], [_SYSTEM, *_ROUND, _LATE_SYSTEM], tools=True)
        # A template that prints any role verbatim would show a role name that its model never saw.
        if self.template.names("developer"):
            late = [_SYSTEM, _DEVELOPER, _ASK, _ANSWER, _LATE_DEVELOPER, _AGAIN]
            self.allow("developer", [_DEVELOPER, _ASK], late, tools=True)

    def find_reasoning(self) -> None:
        # Most templates keep reasoning only until the next user turn.
        calling = [_ASK, *_calls("a", reasoning_content="zqthought")]
        answering = [_ASK, _ANSWER | {"reasoning_content": "zqthought"}]
        for history in (calling, answering):
            if self.adopt(_each("reasoning", *_REASONING_FIELDS), history, tools=True):
                return
        if not self.dialect.reasoning_always:
            self.dialect = replace(self.dialect, reasoning=None)


def _each(field: str, *values: Any) -> list[dict[str, Any]]:
    return [{field: value} for value in values]


def find_dialect(template: ChatTemplate, tool_parser: str | None, call_ids: str) -> Dialect:
    prober = _Prober(template)
    prober.find_basics()
    prober.find_tools(tool_parser, call_ids)
    prober.find_roles()
    prober.find_reasoning()
    return prober.dialect


def sample(template: ChatTemplate, dialect: Dialect) -> str:
    """Render a prompt that has a turn of every kind."""
    return _Prober(template).render(dialect, [_SYSTEM, *_ROUND, _ANSWER, _AGAIN], _TOOLS)


class TurnSamples(NamedTuple):
    """Prompts, and parts of prompts, that show how a template opens and closes turns."""

    question: str
    without_tools: str
    after_answer: str
    ending_in_call: str
    before_result: str
    after_result: str


def turn_samples(template: ChatTemplate, dialect: Dialect) -> TurnSamples:
    render = partial(_Prober(template).render, dialect)
    answered = render([_ASK, _ANSWER], [], add_generation_prompt=False)
    talk = render([_SYSTEM, _DEVELOPER, _ASK, _ANSWER, _LATE_SYSTEM, _AGAIN], []) + render([_ASK], [])
    before_result, _, after_result = render(_ROUND, _TOOLS).partition(_ROUND[-1]["content"])
    return TurnSamples(
        question=render([_ASK], [], add_generation_prompt=False),
        without_tools=talk + answered,
        after_answer=answered.partition(_ANSWER["content"])[2],
        ending_in_call=render(_ROUND[:-1], _TOOLS, add_generation_prompt=False),
        before_result=before_result,
        after_result=after_result,
    )
