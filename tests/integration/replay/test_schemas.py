"""The published JSON Schemas are current, and describe what the services really write."""

import gzip
import json
import runpy
from collections import defaultdict

import pytest
from jsonschema import Draft202012Validator

from tailrace_runtime.kafka.topics import Topic
from tests.harness import wait_for
from tests.integration.replay.traffic import EXAMPLES, ROOT

FOLDER = ROOT / "docs" / "schemas"
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))
EXAMPLES_PER_SHAPE = 3


def validator(name):
    return Draft202012Validator(json.loads((FOLDER / f"{name}.json").read_text()))


def test_the_schemas_are_current():
    assert {file.stem for file in FOLDER.glob("*.json")} == set(GENERATOR["MODELS"])
    for name in GENERATOR["MODELS"]:
        assert validator(name).schema == GENERATOR["schema"](name), "Run python docs/generate.py"
        Draft202012Validator.check_schema(validator(name).schema)


def whole_values(stack, topic):
    """Keys and values, with chunks joined by the rule in docs/topics.md."""
    parts = defaultdict(dict)
    for record in stack.records(topic):
        key, value = record.key or b"", record.value
        if header := dict(record.headers).get("chunk"):
            key, (token, index, count) = key.rpartition(b"#")[0], header.split()
            parts[key, token][int(index)] = value
            if len(parts[key, token]) < int(count):
                continue
            value = b"".join(part for _, part in sorted(parts.pop((key, token)).items()))
        if value and not value.startswith(b"rubbish"):
            yield key.decode(), json.loads(value)


def shape(value):
    if isinstance(value, dict):
        return frozenset((k, v if k == "type" else shape(v)) for k, v in value.items())
    return frozenset(map(shape, value)) if isinstance(value, list) else type(value)


def some_of_each_shape(values):
    """The validator is too slow for all."""
    by_shape = defaultdict(list)
    for value in values:
        by_shape[shape(value)].append(value)
    return [value for same in by_shape.values() for value in same[:EXAMPLES_PER_SHAPE]]


@pytest.fixture(scope="module")
def stack(traffic):
    """Adds what the traffic lacks: an unreadable record."""
    traffic.stack.produce("tokens", b"rubbish", partition=0)
    wait_for(lambda: traffic.stack.records("dead-letters") and traffic.stack.records("snapshots"))
    return traffic.stack


@pytest.mark.parametrize("topic", sorted(set(Topic) - {Topic.SUBMISSIONS, Topic.ANSWERS}))
def test_real_records_are_valid(stack, topic):
    values = []
    for _, value in whole_values(stack, topic):
        field = {"tokens": "entries", "clean": "events"}.get(topic)
        values += [value | {field: [item]} for item in value[field]] if field else [value]
    check = validator(topic)
    for value in some_of_each_shape(values):
        check.validate(value)
    assert not check.is_valid(values[0] | {"v": 2})


def test_recordings_are_valid(traffic):
    lines = gzip.decompress(traffic.file.read_bytes()).splitlines()[::50]
    check = validator("recording")
    for line in [*lines, *(file.read_bytes() for file in EXAMPLES.glob("*.jsonl"))]:
        check.validate(json.loads(line))


def test_a_payload_is_checked_by_its_kind():
    check = validator("clean")
    assert not check.is_valid({"v": 1, "events": [["id", 0, 0, "call", "text"]]})
    assert check.is_valid({"v": 1, "events": [["id", 0, 0, "a_later_kind", "text"]], "a_later_field": 1})
