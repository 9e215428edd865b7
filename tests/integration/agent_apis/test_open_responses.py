"""The Open Responses compliance tests. They are outside data, and run from a copy."""

import json
import shutil
import subprocess

from tests.harness import wait_for
from tests.harness.mcp_server import tool_call
from tests.harness.programs import program
from tests.integration.kinds.samples import SEER

# Its requests that offer no tools get the call as plain text.
SCRIPT = f"It is mild. {tool_call('get_weather', location='San Francisco, CA')}"


def test_the_whole_suite_passes(shared, site, client, tmp_path):
    bun, suite = program("bun"), shutil.copytree(shared / "suites/open-responses", tmp_path / "suite")
    suite.chmod(0o700)
    # One of its requests has an image, so the model needs vision.
    flags = ["--engine", "script", "--model", SEER, "--served-model-name", "seer", "--script-text", SCRIPT]
    engine = site.add_engine(*flags, "--tool-call-parser", "hermes")
    try:
        (suite / "package.json").write_text("{}")
        subprocess.run([bun, "add", "zod@3.25.76"], cwd=suite, check=True, timeout=120)
        engine.wait_ready()
        wait_for(lambda: "seer" in [model.id for model in client.models.list()], "the model to be listed")
        options = ["--base-url", f"{site.url}/v1", "--api-key", "mill", "--model", "seer", "--json"]
        command = [bun, "run", "bin/compliance-test.ts", *options]
        ended = subprocess.run(command, cwd=suite, stdout=subprocess.PIPE, timeout=120)
    finally:
        engine.terminate()
    report = json.loads(ended.stdout)
    assert {one["id"]: one.get("errors") for one in report["results"] if one["status"] != "passed"} == {}
    assert report["summary"] == {"passed": 17, "failed": 0, "skipped": 0, "total": 17}
