"""The routes file. A table is a model name that clients may ask for, and says which models answer."""

import logging
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tailrace_gateway.types import Target
from tailrace_runtime.encoding.text import read_toml
from tailrace_runtime.errors import UserError

log = logging.getLogger("tailrace.gateway")
_QUOTES = "Put a name with a dot in quotes"


class _MirrorTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    target: str
    share: float = Field(default=1, ge=0, le=1)


class _RouteTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    targets: dict[str, Annotated[float, Field(ge=0, le=1e9)]]
    mirror: _MirrorTable | None = None


class ModelRoute(NamedTuple):
    # A target whose weight is 0 is left out.
    weights: dict[Target, float]
    mirror: Target | None = None
    mirror_share: float = 0


class Routes:
    """The routes that are in force."""

    def __init__(self, path: Path | None) -> None:
        """Raise `UserError` for a bad file."""
        self._path = path
        self.by_name = read_routes(path) if path else {}

    async def reload(self) -> None:
        assert self._path is not None
        self.by_name = read_routes(self._path)
        log.info("Read %d routes from %s", len(self.by_name), self._path)

    def targets(self, name: str) -> list[Target]:
        """Return a route's targets. Any other name is its own target."""
        return list(route.weights) if (route := self.by_name.get(name)) else [Target(name)]

    def served_names(self, name: str) -> set[str]:
        return {target.name for target in self.targets(name)}


def read_routes(path: Path) -> dict[str, ModelRoute]:
    routes = {}
    for name, table in read_toml(path).items():
        try:
            routes[name] = _route(name, table)
        except ValueError as error:
            raise UserError(f"{path}: The route {name!r}: {error}.") from None
    # Otherwise a file that was cut short would take every alias away.
    if not routes:
        raise UserError(f"{path} holds no route.")
    return routes


def _route(name: str, table: Any) -> ModelRoute:
    if not name or name != name.strip():
        raise ValueError("Its name is empty, or has spaces around it")
    try:
        read = _RouteTable.model_validate(table)
    except ValidationError as error:
        raise ValueError(_explain(error)) from None
    weights = {Target.parse(text): weight for text, weight in read.targets.items() if weight}
    if not weights:
        raise ValueError("It needs a target with a weight above 0")
    if not read.mirror:
        return ModelRoute(weights)
    return ModelRoute(weights, Target.parse(read.mirror.target), read.mirror.share)


def _explain(error: ValidationError) -> str:
    # An unknown field explains a missing one, so it goes first.
    problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    where, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] in ("model_type", "dict_type"):
        example = '{ target = "NAME", share = 0.1 }' if where == "mirror" else '{ "NAME" = 100 }'
        return f"Write [NAME], and below it `{where or 'targets'} = {example}`"
    # TOML reads the dot in a name like qwen2.5 as a table inside a table.
    if isinstance(value, dict) and problem["type"] == "float_type":
        return f'{where}: {_QUOTES}, as in "Qwen2.5-7B" = 100'
    if problem["type"] == "extra_forbidden":
        is_nested = isinstance(value, dict) and "targets" in value
        return f'{_QUOTES}, as in ["Qwen2.5-7B"]' if is_nested else f"{where!r} is not a field"
    return f"{where}: {problem['msg']}"
