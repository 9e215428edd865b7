"""One description of each route serves both the router and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web
from pydantic import BaseModel


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    # Its name is the operation's id, and its docstring the summary.
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    # The JSON of a success, if it can answer with JSON.
    result: type[BaseModel] | None
    # The shapes that the body may have.
    bodies: tuple[type[BaseModel], ...] = ()
    query: type[BaseModel] | None = None
    streams: bool = False
    headers: tuple[str, ...] = ()

    def route(self) -> web.RouteDef:
        return web.route(self.method, self.path, self.handler)
