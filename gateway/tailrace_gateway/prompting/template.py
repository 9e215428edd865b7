"""Renders chat templates as transformers does, in a sandbox with time and size limits."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tailrace_gateway.errors import ApiError
from tailrace_gateway.prompting.budget import Budget, TooLongForLoop
from tailrace_gateway.prompting.conversation import Message, Tool

MAX_CHARS = 64 << 20
_MAX_INT_BITS = 1 << 16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_TAG = "CONTINUE_FINAL_MESSAGE_TAG "

_budget: ContextVar[Budget] = ContextVar("budget")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _OwnList(list[Any]):
    """A list that the template created and may mutate, as Kimi's does. The request's data stays read-only."""


class _Instrumenter(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return self.generic_visit(node) if node.items else _internal("_own_list")

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_internal("_check")))
        return node


def _internal(name: str) -> nodes.Filter:
    return nodes.Filter(nodes.Const(0), name, [], [], None, None)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INT_BITS:
                raise OverflowError("a number is too large")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, str | list | tuple) and count * len(repeated) > MAX_CHARS:
                raise OverflowError("a repetition is too long")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # This gives Jinja's results, but avoids its exception and abstract-class checks on every access.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, Namespace, LoopContext):
            return not attr.startswith("_")
        if type(obj) is _OwnList and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is Macro:
            _budget.get().check()
        return super().call(context, obj, *args, **kwargs)


@jinja2.pass_context  # This keeps the compiler from folding the call away.
def _check(_context: Context, _value: int) -> None:
    _budget.get().check()


@jinja2.pass_context
def _own_list(_context: Context, _value: int) -> _OwnList:
    return _OwnList()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Encode JSON. Unlike Jinja's own filter, do not escape HTML, and keep the order of keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters.update(tojson=_tojson, _check=_check, _own_list=_own_list)
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)


# Variables that a request's template arguments may not replace.
RESERVED = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message", *_SANDBOX.globals}
)


@lru_cache(maxsize=64)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str]]:
    tree = _Instrumenter().visit(_SANDBOX.parse(source))
    tree.set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree), frozenset(meta.find_undeclared_variables(tree))


class ChatTemplate:
    """A compiled chat template. Any failure to compile or render it raises `ApiError` with status 400."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._globals = {**_SANDBOX.globals, **special_tokens}
        try:
            self._template, self.variables = _compile(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ApiError(400, f"The model's chat template is invalid: {error}", param="model") from None

    def names(self, word: str) -> bool:
        """Return whether the word is a string literal in the source."""
        return any(quote + word + quote in self.source for quote in "'\"")

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        add_generation_prompt: bool = False,
        **kwargs: Any,
    ) -> str:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return self.render_within(Budget(), variables | kwargs)

    def render_within(self, budget: Budget, variables: Mapping[str, Any]) -> str:
        reset = _budget.set(budget)
        try:
            context = self._template.new_context({**self._globals, "documents": None, **variables}, True)
            pieces, size = [], 0
            for piece in self._template.root_render_func(context):
                size += len(piece)
                if size > MAX_CHARS:
                    raise OverflowError(f"its output is longer than {MAX_CHARS} characters")
                pieces.append(piece)
            return "".join(pieces)
        except (TooLongForLoop, ApiError):
            raise
        except Exception as error:  # A template is a program that runs on the client's data.
            reason = str(error)[:500].encode(errors="replace").decode() or type(error).__name__
            message = f"The model's chat template cannot render this conversation: {reason}"
            raise ApiError(400, message, param="messages") from None
        finally:
            _budget.reset(reset)


def tag_end(messages: list[Message]) -> list[Message]:
    """Mark where the last message's text ends, so that `cut_at_tag` can drop what closes its turn."""
    content = messages[-1].get("content") if messages else None
    if isinstance(content, str):
        content += _TAG
    elif content:
        content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _TAG}]
    else:
        raise ApiError(400, "The last message has no content to continue.", param="continue_final_message")
    return [*messages[:-1], messages[-1] | {"content": content}]


def cut_at_tag(text: str) -> str:
    end = text.rfind(_TAG.rstrip())
    if end < 0:
        message = "The model's chat template does not show the last message, so it cannot be continued."
        raise ApiError(400, message, param="continue_final_message")
    # A template that trims messages has trimmed the tag, and would have trimmed the text before it.
    return text[:end] if text.startswith(_TAG, end) else text[:end].rstrip()
