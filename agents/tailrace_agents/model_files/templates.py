"""A model's chat templates, and the parsers that go with them."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tailrace_agents.model_files.conversion import tekken_template, wants_tekken
from tailrace_agents.model_files.folders import ModelSource, first_line, read_json
from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError
from tailrace_runtime.formats import detect_formats, reasoning_format, tool_format
from tailrace_runtime.service.settings import EngineSettings

log = logging.getLogger(__name__)

# The gateway describes tools in this format to a model whose template has no format of its own.
FALLBACK_TOOL_FORMAT = "hermes"

# The templates in `bundled/`, under vLLM's names for tokenizer modes, with the architectures that need them.
_BUNDLED = {
    "deepseek_v32": ("DeepseekV32ForCausalLM",),
    "deepseek_v4": ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"),
    "kimi_k3": ("KimiK3ForConditionalGeneration",),
}
# vLLM's name for the parser that the model's own files describe.
_OWN_PARSER = "hf"

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {"type": "function", "function": {"name": "book", "description": "Books.", "parameters": _SCHEMA}}


def load_templates(
    folder: Path, tokenizer_config: dict[str, Any], architectures: list[str], settings: EngineSettings
) -> dict[str, str]:
    if override := settings.chat_template:
        templates = {"default": _read_override(override)}
    elif settings.tokenizer_mode in _BUNDLED or wants_tekken(settings):
        templates = _substitute_templates(architectures, settings)
    else:
        templates = _find(folder, tokenizer_config) or _substitute_templates(architectures, settings)
    for source in templates.values():
        try:
            _environment().parse(_GENERATION_TAG.sub("", source))
        except jinja2.TemplateSyntaxError as error:
            whose = "The --chat-template" if override else "The model's chat template"
            raise UserError(f"{whose} has an error in line {error.lineno}: {first_line(error)}.") from None
    return templates


def choose_parsers(
    templates: dict[str, str], special_tokens: dict[str, str], settings: EngineSettings
) -> tuple[str | None, str | None]:
    """Return the canonical names of the tool and reasoning formats."""
    source = templates.get("tool_use") or templates.get("default") or ""
    tool, reasoning = detect_formats(source, _render_sample(source, special_tokens))
    tool_origin = reasoning_origin = "from the chat template"
    for flag, named, found in (
        ("--tool-call-parser", settings.tool_call_parser, tool),
        ("--reasoning-parser", settings.reasoning_parser, reasoning),
    ):
        if named == _OWN_PARSER and found is None:
            raise UserError(f"{flag} {_OWN_PARSER}: the model's files show no format that Tailrace knows.")
    if tool is None:
        tool, tool_origin = FALLBACK_TOOL_FORMAT, "the chat template has no tool format"
    if settings.tool_call_parser and settings.tool_call_parser != _OWN_PARSER:
        tool, tool_origin = settings.tool_call_parser, "from --tool-call-parser"
    if settings.reasoning_parser and settings.reasoning_parser != _OWN_PARSER:
        reasoning, reasoning_origin = settings.reasoning_parser, "from --reasoning-parser"
    tool = None if tool.lower() == "none" else tool_format(tool).name
    reasoning = None if not reasoning or reasoning.lower() == "none" else reasoning_format(reasoning).name
    log.info(
        "Tool parser: %s (%s). Reasoning parser: %s (%s).",
        *(tool or "none", tool_origin, reasoning or "none", reasoning_origin),
    )
    return tool, reasoning


def _substitute_templates(architectures: list[str], settings: EngineSettings) -> dict[str, str]:
    """Return a substitute template for a model whose prompt vLLM writes in Python."""
    by_architecture = (mode for mode, names in _BUNDLED.items() if set(names) & set(architectures))
    mode = settings.tokenizer_mode if settings.tokenizer_mode in _BUNDLED else next(by_architecture, None)
    if mode:
        return {"default": read_text(Path(__file__).with_name("bundled") / f"{mode}.jinja")}
    derived = tekken_template(ModelSource.of_tokenizer(settings))
    return {"default": derived} if derived else {}


def _read_override(value: str) -> str:
    path = os.path.expanduser(value)
    if os.path.exists(path):  # Unlike Path.exists, this takes a text too long for a file name.
        source = read_text(Path(path))
        if not source.strip():
            raise UserError(f"The --chat-template file {value} is empty.")
        return (
            _named(read_json(Path(path)), path).get("default", source) if path.endswith(".json") else source
        )
    if "{{" not in value and "{%" not in value:
        raise UserError(f"--chat-template {value!r} is neither a file nor a Jinja template.")
    return value


def _find(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Find the templates in transformers' order: separate files come before the tokenizer's config."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    return (
        {name: read_text(path) for name, path in files.items()}
        or _named(tokenizer_config, "tokenizer_config.json")
        or _named(read_json(folder / "chat_template.json"), "chat_template.json")
    )


def _named(config: dict[str, Any], where: str) -> dict[str, str]:
    found = config.get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    if isinstance(found, dict) and all(isinstance(part, str) for pair in found.items() for part in pair):
        return found
    raise UserError(f"`chat_template` in {where} is neither a template nor a list of named ones.")


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, *_, **__: json.dumps(value, ensure_ascii=False)
    environment.globals["strftime_now"] = lambda _: ""
    return environment


def _render_sample(source: str, special_tokens: dict[str, str]) -> str:
    """Render a turn with a call, to reveal markers that the template assembles from pieces."""
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "book", "arguments": arguments}}
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            template = _environment().from_string(_GENERATION_TAG.sub("", source))
            return template.render(special_tokens, messages=messages, tools=[_TOOL])
        except Exception as error:  # A template may refuse tools in any way. Detection then uses its source.
            log.debug("The chat template does not render a sample call: %s", error)
    return ""
