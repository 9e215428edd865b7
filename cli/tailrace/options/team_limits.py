"""The flags that set a team's limits. They have no variables, since some are named like a gateway's."""

import argparse
import re
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from tailrace.options.parsing import flag
from tailrace_runtime.errors import UserError
from tailrace_schemas.api.teams import TeamSettings

_LISTS = ("models", "denied_models")


def add_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits", "`none` removes one. They are never read from variables.")
    group.add_argument("--budget", metavar="DOLLARS", help="What it may spend in a month.")
    for name, field in TeamSettings.model_fields.items():
        kind: dict[str, Any] = {"metavar": "NAME" if name == "cache_group" else "NUMBER"}
        if name in _LISTS:
            kind = {"metavar": "MODEL", "nargs": "+", "action": "extend"}
        group.add_argument(flag(name), help=field.description, **kind)


def read_limits(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given, and `budget` in cents. One that is to go has its default."""
    given = {name: value for name, value in vars(args).items() if name in TeamSettings.model_fields}
    try:
        settings = TeamSettings(**{name: one for name, one in given.items() if one not in ("none", ["none"])})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{flag(str(problem['loc'][0]))}: {problem['msg']}.") from None
    limits = settings.model_dump(include=set(given))
    if "budget" in args:
        if not re.fullmatch(r"none|\d{1,12}(\.\d\d?)?", args.budget):
            raise UserError(f"--budget: {args.budget!r} is not `none`, or dollars such as 500 or 12.50.")
        limits["budget"] = None if args.budget == "none" else int(Decimal(args.budget) * 100)
    return limits
