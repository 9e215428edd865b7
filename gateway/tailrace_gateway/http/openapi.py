"""The OpenAPI document, made from the operations and their pydantic models."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from tailrace_gateway.api.common.operations import Operation
from tailrace_schemas.api.errors import AnthropicError, OpenAiError

_PATH_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_HEADERS: dict[str, tuple[dict[str, Any], str]] = {
    "Tailrace-Resumable": (
        {"type": "string", "enum": ["true", "false"]},
        "With `true`, every event has an `id:` line, and generation goes on when the client goes away.",
    ),
    "Last-Event-ID": (
        {"type": "string", "pattern": "^[0-9]{1,18}$"},
        "The last `id:` that the client has seen.",
    ),
}
_ERRORS = {
    "4XX": "The request is invalid (400), has no valid key (401), names nothing known (404), "
    "is too large (413), or must wait for `Retry-After` (429).",
    "5XX": "The request failed, or no engine took it in time.",
}
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key, as OpenAI's clients send it."},
    "key": {
        "type": "apiKey",
        "in": "header",
        "name": "x-api-key",
        "description": "The same, as Anthropic's clients do.",
    },
}
_STATUS_ROUTES = {
    "/health": "Answers 200 while the process lives.",
    "/ready": "Answers 200 once a request would be served, else 503.",
    "/ping": "The same as `/ready`, under SageMaker's name.",
    "/metrics": "Prometheus metrics.",
    "/version": "Tailrace's release, as `version`.",
    "/load": "The streams that this gateway has open, as `server_load`.",
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """Use `anyOf`, because some items may omit their tag, which OpenAPI's discriminator forbids."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def openapi_document(operations: Sequence[Operation], *, needs_key: bool) -> dict[str, Any]:
    models: list[type[BaseModel]] = [OpenAiError, AnthropicError]
    for operation in operations:
        models += [*operation.bodies, *operation.events, *([operation.result] if operation.result else [])]
    pairs: list[tuple[type[BaseModel], JsonSchemaMode]] = [(model, "validation") for model in models]
    _, definitions = models_json_schema(
        pairs, ref_template="#/components/schemas/{model}", schema_generator=_Generator
    )
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        path = _PATH_PARAMETER.sub(r"{\1}", operation.path)
        paths.setdefault(path, {})[operation.method.lower()] = _operation(operation)
    for path, summary in _STATUS_ROUTES.items():
        status = {"operationId": path[1:], "summary": summary, "security": []}
        paths[path] = {"get": status | {"responses": {"default": {"description": summary}}}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Tailrace",
            "version": version("tailrace"),
            "description": "OpenAI's and Anthropic's APIs, with streams that any gateway can resume. "
            "Null means absent, and unknown fields are ignored. "
            "The schema of a `text/event-stream` is that of each event's `data`.",
        },
        "paths": paths,
        "security": [{"bearer": []}, {"key": []}, *([] if needs_key else [{}])],
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SECURITY},
    }


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": _any_of([model])}


def _any_of(models: Sequence[type[BaseModel]]) -> dict[str, Any]:
    references = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
    return {"schema": references[0] if len(models) == 1 else {"anyOf": references}}


def _operation(operation: Operation) -> dict[str, Any]:
    content = _json(operation.result) if operation.result else {}
    if operation.events:
        content["text/event-stream"] = _any_of(operation.events)
    if operation.downloads:
        content["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
    error = _json(AnthropicError if operation.path.startswith("/v1/messages") else OpenAiError)
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__ or "",
        **({"description": f"Also at {' and '.join(operation.aliases)}."} if operation.aliases else {}),
        "parameters": _parameters(operation),
        "responses": {"200": {"description": "Success.", "content": content}}
        | {status: {"description": text, "content": error} for status, text in _ERRORS.items()},
    }
    if operation.bodies:
        body = {operation.uploads or "application/json": _any_of(operation.bodies)}
        described["requestBody"] = {"required": True, "content": body}
    return described


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in _PATH_PARAMETER.findall(operation.path)
    ]
    if operation.query:
        fields = operation.query.model_json_schema(schema_generator=_Generator)["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    for name in operation.headers:
        schema, description = _HEADERS[name]
        parameters.append({"name": name, "in": "header", "schema": schema | {"description": description}})
    return parameters
