"""Processes whose parsers differ."""

import openai
import pytest

from tests.harness import Stack, get
from tests.harness.plugins import with_format
from tests.integration.api.helpers import ASK, CHAT_TIDE, openai_client
from tests.system.faults.scripts import Script

OTHER_HERMES = """
from dataclasses import replace
from tailrace_runtime.formats.tools import TOOL_FORMATS

ROW = replace(next(row for row in TOOL_FORMATS if row.name == "hermes"), call_open=" five six")
"""
ACME = """
from tailrace_runtime.formats import Json, ToolFormat

ROW = ToolFormat(name="acme", call_open="<call>", name_close="|", arguments=Json(), call_close="</call>")
"""


def test_a_stream_that_moves_to_other_parsers_after_a_crash_fails(pairs, clients, broker, tmp_path):
    text = "One two three four five six. " * 100
    script = Script("tools", {"messages": ASK, "tools": [CHAT_TIDE], "engine_options": {"text": text}})
    call = clients.start(script).wait_started(10)
    for worker in pairs.pipelines:
        worker.kill()
    with Stack(broker, tmp_path, prefix=pairs.prefix) as other:
        worker = other.add_pipeline(env=with_format(tmp_path / "plugin", OTHER_HERMES))
        assert call.wait().end == "parser_changed"
        assert text.startswith(call.answer.text[0, "content"])
        assert pairs.metrics_record(call.id)["error_code"] == "parser_changed"
        worker.terminate()


def test_a_parser_that_only_the_engine_has_is_named(pairs, broker, script_model, tmp_path):
    with Stack(broker, tmp_path, prefix=pairs.prefix) as other, openai_client(pairs.url) as client:
        flags = ("--engine", "script", "--model", script_model, "--served-model-name", "acme-model")
        engine = other.add_engine(*flags, "--tool-call-parser", "acme", env=with_format(tmp_path / "p", ACME))
        engine.wait_ready().wait_until(lambda: "acme" in pairs.gateways[0].log, "the gateway to hear of it")
        with pytest.raises(openai.InternalServerError, match="Unknown tool-call parser 'acme'"):
            client.chat.completions.create(model="acme-model", messages=ASK)
        assert get(f"{pairs.url}/ready")[0] == 200
        engine.terminate()
