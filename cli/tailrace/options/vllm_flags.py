"""Rewrites a command line that was written for `vllm serve`, so that Tailrace sees the options it shares."""

import json
import os
import sys
from collections.abc import Collection, Iterable, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.options.config_file import as_flag, read_config
from tailrace.options.parsing import flag, split_variable, variable
from tailrace.options.vllm_server_options import HARMLESS, why_refused
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import Settings

_JSON_FLAGS = ("--default-chat-template-kwargs", "--override-generation-config", "--mm-processor-kwargs")


class Option(NamedTuple):
    flag: str
    values: list[str]
    # True for the form FLAG=VALUE, which lets the value begin with a dash.
    is_joined: bool = False

    def words(self) -> list[str]:
        if self.is_joined:
            return [f"{self.flag}={self.values[0]}", *self.values[1:]]
        return [self.flag, *self.values]


def translate(
    words: list[str], models: Iterable[type[Settings]], environ: MutableMapping[str, str] = os.environ
) -> list[str]:
    """Merge the command line, TAILRACE_ENGINE_ARGS (popped from `environ`) and `--config`; first wins."""
    own_flags = {flag(name): field for model in models for name, field in model.model_fields.items()}
    # In vLLM, --hf-token is a switch too.
    text_flags = {name for name, field in own_flags.items() if field.annotation is not bool} - {"--hf-token"}
    given = _options(words)
    from_variable = _options(split_variable("engine_args", environ.pop(variable("engine_args"), "")))
    if not any(option.flag == "--engine-args" for option in given):
        given = _with_fallbacks(given, from_variable)
    options = [option for option in given if option.flag != "--config"]
    for config in (option for option in given if option.flag == "--config"):
        options = _with_fallbacks(options, _config_options(config.values, text_flags))
    kept = [_normalised(option) for option in _with_dotted_merged(options) if _is_needed(option, own_flags)]
    return [word for option in kept for word in option.words()]


def _options(words: list[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if word.startswith("--engine-args=-"):
            word = word.removeprefix("--engine-args=")
        if word.startswith("--"):
            key, equals, value = word.partition("=")
            options.append(Option(as_flag(key), [value] if equals else [], bool(equals)))
        elif word.startswith("-") and word[1:2].isalpha():
            options.append(Option(word, []))
        elif options:
            options[-1].values.append(word)
        else:
            options.append(Option("--model", [word]))
    return options


def _with_fallbacks(preferred: list[Option], fallbacks: list[Option]) -> list[Option]:
    taken = {option.flag for option in preferred}
    return [*(option for option in fallbacks if option.flag not in taken), *preferred]


def _config_options(paths: list[str], text_flags: Collection[str]) -> list[Option]:
    if len(paths) != 1:
        raise UserError("--config takes one YAML file.")
    options = []
    for name, value in read_config(Path(paths[0]).expanduser(), text_flags).items():
        if isinstance(value, bool):
            options.append(Option(name if value else f"--no-{name.removeprefix('--')}", []))
        elif isinstance(value, str):
            options.append(Option(name, [value], is_joined=True))
        elif value:
            options.append(Option(name, value))
    return options


def _with_dotted_merged(options: list[Option]) -> list[Option]:
    """Merge dotted flags, such as `--override-generation-config.temperature 0.5`, into their JSON."""
    others: list[Option] = []
    objects: dict[str, dict[str, Any]] = {}
    for option in options:
        name, _, key = option.flag.partition(".")
        if name in _JSON_FLAGS and key and len(option.values) == 1:
            *outer_keys, key = key.split(".")
            target = objects.setdefault(name, {})
            for outer in outer_keys:
                if not isinstance(target := target.setdefault(outer, {}), dict):
                    raise UserError(f"{option.flag} sets a key of `{outer}`, which is given a value too.")
            target[key] = _json_or_text(option.values[0])
        else:
            others.append(option)
    return [*others, *(Option(name, [json.dumps(merged)]) for name, merged in objects.items())]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_needed(option: Option, own_flags: Collection[str]) -> bool:
    name = option.flag.removeprefix("--")
    if option.flag in own_flags:
        # Without a value, --hf-token tells vLLM to use the saved token, which Tailrace does anyway.
        return bool(option.values) or name != "hf-token"
    if name.removeprefix("no-") in HARMLESS:
        print(f"tailrace: {option.flag} is not needed here, and has no effect.", file=sys.stderr)
        return False
    if reason := why_refused(name):
        raise UserError(f"{option.flag} is an option of vLLM's own server. {reason}")
    return not (name.startswith("no-") and why_refused(name.removeprefix("no-")))


def _normalised(option: Option) -> Option:
    """Convert `--allowed-origins` from vLLM's JSON list to separate values."""
    if option.flag != "--allowed-origins" or len(option.values) != 1:
        return option
    origins = _json_or_text(option.values[0])
    return Option(option.flag, [str(origin) for origin in origins]) if isinstance(origins, list) else option
