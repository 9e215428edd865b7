import json
from functools import cache, partial

import pytest
from jsonschema import Draft202012Validator

from tests.integration.api.helpers import anthropic_client, openai_client, sent


@pytest.fixture(scope="module")
def client(stack):
    with openai_client(stack.url) as client:
        yield client


@pytest.fixture(scope="module")
def claude(stack):
    with anthropic_client(stack.url) as client:
        yield client


@pytest.fixture
def job(stack, http):
    return partial(sent, stack, http)


@pytest.fixture(scope="package")
def conform(shared):
    """Checks an event or a response against the Open Responses schema."""
    components = json.loads((shared / "specs/openresponses-openapi-2026-04-24.json").read_text())[
        "components"
    ]
    names = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in components["schemas"].items()
        if name.endswith("StreamingEvent")
    }

    @cache
    def validator(name):
        return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})

    def check(value, name=None):
        validator(name or (names[value["type"]] if "type" in value else "ResponseResource")).validate(value)

    return check
