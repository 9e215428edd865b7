"""The routes file."""

import pytest

from tailrace_gateway.routing.routes import read_routes
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings
from tests.system.monitoring.support import ROOT


def read(tmp_path, text):
    (path := tmp_path / "routes.toml").write_bytes(text.encode("utf-8-sig"))
    return read_routes(path)


def test_a_file_from_windows(tmp_path):
    text = '\r\n["a.b"]\r\ntargets = { "m@/models/m@main" = 0.5, n = 2, old = 0 }\r\nmirror.target = "c"\r\n'
    assert read(tmp_path, text) == {"a.b": ({("m", "/models/m@main"): 0.5, ("n", None): 2}, ("c", None), 1)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a = "m"', "Write .NAME., and below it `targets = "),
        ('a.targets = ["m"]', "below it `targets = "),
        ("a.target = { m = 1 }", "'target' is not a field"),
        ("a.targets = { m = 0 }", "a weight above 0"),
        ("a.targets = { m = nan }", "targets.m: Input should be"),
        ('a.targets = { m = "5%" }', "targets.m: Input should be a valid number"),
        ('a.targets = { "m@" = 1 }', "'m@' is not NAME or NAME@VERSION"),
        ("a.targets = { qwen2.5 = 1 }", "a dot in quotes"),
        ("[qwen2.5]\ntargets = { m = 1 }", "a dot in quotes"),
        ('a = { targets = { m = 1 }, mirror = "c" }', "below it `mirror = "),
        ('a = { targets = { m = 1 }, mirror = { target = "c", share = 10 } }', "mirror.share: .* equal to 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=f"routes.toml: The route .*{message}"):
        read(tmp_path, text)


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no route"):
        read(tmp_path, "# Routes\n")


def test_the_example_leads_to_the_default_model():
    assert list(read_routes(ROOT / "examples/routes.toml")["default"].weights) == [
        (EngineSettings().model, None)
    ]
