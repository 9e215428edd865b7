"""Turns settings models into flags and `TAILRACE_<OPTION>` environment variables, and back."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import SecretStr, ValidationError

from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import Settings

S = TypeVar("S", bound=Settings)
# For a Service named `tailrace` or `tailrace-status`, Kubernetes gives every pod of the namespace such an
# address in TAILRACE_PORT or TAILRACE_STATUS_PORT. Its other variables have the name of no option.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "TAILRACE_" + name.upper()


def add_options(parser: argparse.ArgumentParser, *models: type[Settings], skip: Collection[str] = ()) -> None:
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    if output := fields.pop("output", None):
        parser.add_argument("-o", "--output", metavar="FILE", help=output.description)
    for name, field in fields.items():
        if name in skip:
            continue
        text = (field.description or "").replace("%", "%%")
        if field.default not in (None, [], {}, False) and not field.is_required():
            text = f"{text.removesuffix('.')} (default: {field.default})."
        kind: dict[str, Any] = {"metavar": name.rsplit("_", 1)[-1].upper()}
        if field.annotation is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            kind.update(nargs="+", action="extend")
        elif get_origin(field.annotation) is Literal:
            kind = {"metavar": "|".join(get_args(field.annotation))}
        parser.add_argument(flag(name), help=text, **kind)


def read_options(model: type[S], args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> S:
    """Read the settings. A flag beats its variable, an empty variable is unset, and lists are shell-split."""
    values: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if (given := getattr(args, name, None)) is not None:
            values[name] = given
        elif text := _read_variable(name, environ):
            values[name] = split_variable(name, text) if get_origin(field.annotation) is list else text
    if "engine_args" in model.model_fields and getattr(args, "unknown", None):
        values["engine_args"] = [*values.get("engine_args", []), *args.unknown]
    try:
        return model(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else ""
        where = f"{flag(name)} ({variable(name)}): " if name else ""
        raise UserError(f"{where}{problem['msg'].removeprefix('Value error, ')}.") from None


def _read_variable(name: str, environ: Mapping[str, str]) -> str:
    text = environ.get(variable(name), "").strip()
    return "" if variable(name).endswith("_PORT") and _SERVICE_LINK.fullmatch(text) else text


def as_environment(settings: Settings) -> dict[str, str]:
    """Return the variables that give a child process these settings, without showing secrets in `ps`."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return shlex.join(map(text, value))
        if isinstance(value, dict):
            return json.dumps(value)
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {variable(name): text(value) for name, value in given.items() if value is not None}


def split_variable(name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"{variable(name)}: {error}.") from None
