"""`/openapi.json`, and `/docs`: the same document as one page that loads nothing from anywhere."""

import json
import re
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Any

import orjson
from aiohttp import web

from tailrace_gateway.api.common.operations import Operation
from tailrace_gateway.web.openapi import openapi_document

_STYLE = """
:root { color-scheme: light dark; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
code { font: 0.92em ui-monospace, monospace; overflow-wrap: anywhere }
h3 { margin: 2rem 0 0.3rem } p { margin: 0.4rem 0 } :target { background: #fc03 }
table { border-collapse: collapse; width: 100%; table-layout: fixed }
td, th { border-top: 1px solid var(--line); padding: 0.3rem 0.8rem 0.3rem 0 }
th { text-align: left } td { vertical-align: top }
"""
_BOUNDS = {
    "minimum": "≥ {}",
    "maximum": "≤ {}",
    "maxLength": "≤ {} characters",
    "maxItems": "≤ {} items",
    "maxProperties": "≤ {} keys",
}


def reference_routes(operations: Sequence[Operation]) -> list[web.RouteDef]:
    @cache
    def files() -> tuple[bytes, str]:
        document = openapi_document(operations)
        return orjson.dumps(document), _page(document)

    async def openapi(request: web.Request) -> web.Response:
        return web.Response(body=files()[0], content_type="application/json")

    async def docs(request: web.Request) -> web.Response:
        policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return web.Response(text=files()[1], content_type="text/html", headers=policy)

    return [web.get("/openapi.json", openapi), web.get("/docs", docs)]


def _page(document: dict[str, Any]) -> str:
    operations = [
        (f"{method.upper()} {path}", operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    contents = [
        (
            f'<a href="#{operation["operationId"]}"><code>{escape(title)}</code></a>',
            _prose(operation["summary"]),
        )
        for title, operation in operations
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Tailrace API</title><style>{_STYLE}</style>",
            f"<h1>Tailrace API {escape(document['info']['version'])}</h1>",
            f"<p>{_prose(document['info']['description'])}</p>",
            '<p>For programs: <a href="openapi.json">openapi.json</a>.</p>',
            _table(("Route", "Does"), contents),
            "<h2>Routes</h2>",
            *(_operation(title, operation) for title, operation in operations),
            "<h2>Objects</h2>",
            *(_object(name, schema) for name, schema in document["components"]["schemas"].items()),
            "</html>",
        ]
    )


def _operation(title: str, operation: dict[str, Any]) -> str:
    rows = [
        (
            f"<code>{escape(one['name'])}</code> in the {one['in']}",
            _type(one["schema"]),
            _notes(one["schema"]),
        )
        for one in operation.get("parameters", ())
    ]
    if body := operation.get("requestBody"):
        rows.append(("Body", _content(body["content"]), ""))
    rows += [
        (f"Answer {status}", _content(answer["content"]), _prose(answer["description"]))
        for status, answer in operation["responses"].items()
        if "content" in answer
    ]
    heading = f'<h3 id="{operation["operationId"]}"><code>{escape(title)}</code></h3>'
    return f"{heading}<p>{_prose(operation['summary'])}</p>{_table(('Part', 'Type', 'Notes'), rows)}"


def _object(name: str, schema: dict[str, Any]) -> str:
    required = schema.get("required", ())
    rows = [
        (f"<code>{escape(key)}</code>{' (required)' if key in required else ''}", _type(field), _notes(field))
        for key, field in schema.get("properties", {}).items()
    ]
    rows.sort(key=lambda row: not row[0].endswith("(required)"))
    return f'<h3 id="{name}">{name}</h3><p>{_notes(schema)}</p>{_table(("Field", "Type", "Notes"), rows)}'


def _content(content: dict[str, Any]) -> str:
    return " or ".join(_type(one["schema"]) if one else "server-sent events" for one in content.values())


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " or ".join(_type(one) for one in schema["anyOf"] if one.get("type") != "null")
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return " or ".join(f"<code>{escape(json.dumps(value))}</code>" for value in values)
    kind = f"list of [{_type(schema['items'])}]" if "items" in schema else schema.get("type", "any")
    bounds = ", ".join(text.format(schema[key]) for key, text in _BOUNDS.items() if key in schema)
    return f"{kind} ({bounds})" if bounds else kind


def _notes(schema: dict[str, Any]) -> str:
    return _prose(schema.get("description", ""))


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>" if rows else ""
