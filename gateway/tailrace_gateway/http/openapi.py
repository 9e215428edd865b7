"""The OpenAPI document, made from the operations and their pydantic models."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from tailrace_gateway.api.admin import OPERATOR_PATHS
from tailrace_gateway.api.admin.projects import RATE_LIMIT_ID
from tailrace_gateway.api.common.operations import Operation
from tailrace_schemas.api.descriptions import BODY_FIELDS, QUERY_FIELDS
from tailrace_schemas.api.errors import AnthropicError, OpenAiError
from tailrace_schemas.api.examples import EXAMPLE_TEAM, EXAMPLES

_PATH_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_HEADERS: dict[str, tuple[dict[str, Any], str]] = {
    "Tailrace-Resumable": (
        {"type": "string", "enum": ["true", "false"]},
        "With `true`, every event has an `id:` line, and generation goes on when the client goes away.",
    ),
    "Idempotency-Key": (
        {"type": "string", "pattern": "^[!-~]{1,255}$"},
        "For 24 hours, a repeat of the request with this key gets the first one's answer, and is not billed.",
    ),
    "Last-Event-ID": (
        {"type": "string", "pattern": "^[0-9]{1,18}$"},
        "The last `id:` that the client has seen.",
    ),
}
_PATH_EXAMPLES = {"projects/{project_id}": EXAMPLE_TEAM, "rate_limits/{id}": RATE_LIMIT_ID}
_ERRORS = {
    400: "The request is invalid, asks for what is not supported, or was blocked by a guard.",
    401: "The key is missing, unknown or expired.",
    403: "This key, or this page's origin, may not do this.",
    404: "There is no such model or object, or it is another team's.",
    408: "The body did not arrive in time.",
    409: "The conversation is busy, the idempotency key has another body, or the team cannot be changed so.",
    410: "The answer for this idempotency key has been deleted.",
    413: "The request is too large.",
    429: "A limit is reached, so wait for `Retry-After`. With `insufficient_quota`, the budget is spent.",
    499: "The request was cancelled.",
    500: "The gateway or the engine failed.",
    501: "The gateway has no file store.",
    502: "The engine's upstream server failed, or an MCP server whose tool was demanded.",
    503: "Something that the request needs, such as an engine, Kafka or the database, is unavailable.",
    504: "The answer did not finish in time.",
}
_SECURITY = {
    "bearer": {
        "type": "http",
        "scheme": "bearer",
        "description": "A team's key, as OpenAI's clients send it.",
    },
    "key": {
        "type": "apiKey",
        "in": "header",
        "name": "x-api-key",
        "description": "The same, as Anthropic's clients do.",
    },
    "admin": {
        "type": "http",
        "scheme": "bearer",
        "description": "The gateway's `--admin-key`, for the operator's routes.",
    },
}


class _Group(NamedTuple):
    name: str
    description: str
    # This matches the start of each path. A route belongs to the last group that matches.
    paths: str


_GROUPS = (
    _Group("Chat and completions", "OpenAI's APIs for text.", "/v1/(chat/)?completions"),
    _Group("Responses", "OpenAI's API for stored conversations.", "/v1/(responses|conversations)"),
    _Group("Messages", "Anthropic's API.", "/v1/messages"),
    _Group("Streams", "Resume or cancel a resumable stream, on any gateway.", "/v1/streams"),
    _Group(
        "Embeddings and scores",
        "Each needs a model that embeds, scores or classifies.",
        "/v1/(embeddings|rerank|score|moderations)|/classify",
    ),
    _Group("Models and tokens", "What is served, and its tokenizers.", "/v1/models|/(de)?tokenize"),
    _Group("Batches", "Queued work, and its files.", "/v1/(files|batches|messages/batches)"),
    _Group("Your team", "The limits, usage and requests of the key's own team.", "/team"),
    _Group("Operator: teams", "Teams, their limits and their budgets.", "/v1/organization/projects"),
    _Group(
        "Operator: keys",
        "Service accounts and their keys.",
        "/v1/organization/.*/(service_accounts|api_keys)",
    ),
    _Group("Operator: usage", "Every team's requests and costs.", "/admin/|/v1/organization/(usage|costs)"),
)
_STATUS_GROUP = {"name": "Status", "description": "Probes and metrics, which need no key."}
_READINESS_ROUTES = ("/ready", "/available", "/ping")
_STATUS_ROUTES = {
    "/health": "Answers 200 while the process lives.",
    "/ready": "Answers 200 once a request would be served, else 503.",
    "/available": "Like `/ready`, but needs no engine.",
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
    schemas = definitions["$defs"]
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        path = _PATH_PARAMETER.sub(r"{\1}", operation.path)
        paths.setdefault(path, {})[operation.method.lower()] = _operation(operation)
        for body in operation.bodies:
            _describe_fields(schemas[body.__name__])
    paths |= {path: {"get": _status_operation(path)} for path in _STATUS_ROUTES}
    errors = {
        f"{model.__name__}{status}": {"description": text, "content": _json(model)}
        for model in (OpenAiError, AnthropicError)
        for status, text in _ERRORS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Tailrace",
            "version": version("tailrace"),
            "description": "OpenAI's and Anthropic's APIs, with streams that any gateway can resume. "
            "The examples name no `model`, so add one if several models have the same task. "
            "Null means absent, and unknown fields are ignored. "
            "The schema of a `text/event-stream` is that of each event's `data`.",
        },
        "tags": [*({"name": one.name, "description": one.description} for one in _GROUPS), _STATUS_GROUP],
        "paths": paths,
        "security": [{"bearer": []}, {"key": []}, *([] if needs_key else [{}])],
        "components": {"schemas": schemas, "responses": errors, "securitySchemes": _SECURITY},
    }


def _describe_fields(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        if shared := "Not supported." if field.get("type") == "null" else BODY_FIELDS.get(name):
            field.setdefault("description", shared)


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
    error = (AnthropicError if operation.path.startswith("/v1/messages") else OpenAiError).__name__
    success = {"200": {"description": "Success.", "content": content}} if content else {}
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "tags": [[group.name for group in _GROUPS if re.match(group.paths, operation.path)][-1]],
        "summary": operation.handler.__doc__ or "",
        **({"description": f"Also at {' and '.join(operation.aliases)}."} if operation.aliases else {}),
        "parameters": _parameters(operation),
        "responses": success
        | {
            str(status): {"$ref": f"#/components/responses/{error}{status}"}
            for status in _statuses(operation)
        },
    }
    if operation.path.startswith(OPERATOR_PATHS):
        described["security"] = [{"admin": []}]
    if operation.bodies:
        kind, body = operation.uploads or "application/json", _any_of(operation.bodies)
        if kind == "application/json":
            body["example"] = EXAMPLES[operation.bodies[0]]
        described["requestBody"] = {"required": True, "content": {kind: body}}
    return described


def _status_operation(path: str) -> dict[str, Any]:
    unready = {"503": {"description": "The gateway is not ready."}} if path in _READINESS_ROUTES else {}
    return {
        "operationId": path[1:],
        "tags": [_STATUS_GROUP["name"]],
        "summary": _STATUS_ROUTES[path],
        "security": [],
        "responses": {"200": {"description": "Success."}} | unready,
    }


def _statuses(operation: Operation) -> list[int]:
    """Return the statuses of the errors that a route can give."""
    path, statuses = operation.path, {400, 401, 403, 429, 500, 503}
    if operation.bodies or operation.query or "{" in path:
        statuses.add(404)
    if operation.bodies:
        statuses |= {408, 413}
    if any("model" in body.model_fields for body in operation.bodies):
        statuses |= {499, 502, 504}
    if operation.starts_work:
        statuses |= {409, 410}
    if path.startswith(("/v1/organization/projects", "/v1/conversations")) and operation.method != "GET":
        statuses.add(409)
    if path.startswith("/v1/files") or "/batches" in path:
        statuses.add(501)
    return sorted(statuses)


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = []
    path = _PATH_PARAMETER.sub(r"{\1}", operation.path)
    for name in _PATH_PARAMETER.findall(path):
        parameter = {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string", "minLength": 1},
        }
        for part, example in _PATH_EXAMPLES.items():
            if part in path and part.endswith(f"{{{name}}}"):
                parameter["example"] = example
        parameters.append(parameter)
    if operation.query:
        query = operation.query.model_json_schema(schema_generator=_Generator)
        for name, field in query["properties"].items():
            parameters.append(_query_parameter(name, field, name in query.get("required", ())))
    for name in (*operation.headers, *(["Idempotency-Key"] if operation.starts_work else [])):
        schema, description = _HEADERS[name]
        parameters.append({"name": name, "in": "header", "description": description, "schema": schema})
    return parameters


def _query_parameter(name: str, field: dict[str, Any], is_required: bool) -> dict[str, Any]:
    """A URL has no null, so an optional parameter has only its own type, and no empty default."""
    schema = dict(field)
    description = schema.pop("description", None) or QUERY_FIELDS.get(name, "")
    schema |= next((one for one in schema.pop("anyOf", ()) if one["type"] != "null"), {})
    if schema.get("default") in (None, "", []):
        schema.pop("default", None)
    # A time may also be a number of seconds, which the viewer would refuse to send as a `date-time`.
    schema.pop("format", None)
    return {
        "name": name,
        "in": "query",
        "required": is_required,
        "description": description,
        "schema": schema,
    }
