"""The page, in headless Chromium."""

import json

import pytest
from selenium.webdriver import Keys

from tests.harness import wait_for
from tests.integration.api.helpers import openai_client
from tests.integration.console.support import KEYS, chat, client
from tests.integration.dispatch.batches import endless_line, line, said, submit
from tests.integration.kinds.samples import SEER, circle, job_of

HOSTILE = "</pre></script><img src=x onerror=document.title='run'><b class=hostile>&amp;\u202e"


def test_a_tool_call(page, keyed):
    page.open(keyed.url, KEYS["ann"])
    page.find("#example").click()
    page.find("#send").click()
    page.wait("#state", "completed")
    assert page.texts(".call .name") == ["get_weather"]
    assert json.loads(page.texts(".call .arguments")[0]) == {"city": "Oslo"}
    assert page.texts(".reasoning") == ["The user wants the weather, and I have a tool for that."]
    assert page.texts(".finish") == ["finish: tool_calls"]
    assert "<tool_call>" in page.texts(".token")
    assert "get_weather" in "".join(page.texts(".jailed"))

    record = keyed.metrics_record(page.find("#stream-id").get_property("value"))
    shown = dict(zip(page.texts("#timings dt"), page.texts("#timings dd"), strict=True))
    assert shown["Tokens in / out"] == f"{record['prompt_tokens']} / {record['completion_tokens']}"
    assert len(page.texts(".token")) == record["completion_tokens"]
    for name, field in [("Jailed", "jailed_ms"), ("First token", "ttft_ms"), ("Total", "duration_ms")]:
        number, unit = shown[name].split()
        scale, rounding = {"ms": (1, 0.51), "s": (1000, 5.1)}[unit]
        assert float(number) * scale == pytest.approx(record[field], abs=rounding), name

    page.wait("#members", "m (script)")
    assert len(page.texts("#lanes li")) == 3
    page.picture("console")
    page.emulate(1280, 1120, "dark")
    page.picture("dark")


def test_tokens_show_as_they_come_until_cancelled(page, keyed):
    page.open(keyed.gateways[1].url).send(step="20", max_tokens="100000")
    page.wait(".clean", "Below the wheel")
    page.wait(".raw", "Below·the·wheel")
    page.wait("#state", "running")
    page.find("#cancel").click()
    page.wait("#state", "cancelled")


def test_a_stop_string(page, keyed):
    page.open(keyed.gateways[1].url).send(script="Say one two three\nfour five", stop="two three\\nfour")
    page.wait("#state", "completed")
    assert page.texts(".text") == ["Say one "]
    assert page.texts(".jailed") == ["·two", "·three", "↵"]
    assert "may begin a stop string" in page.texts(".spans li")[0]


def test_keys(page, keyed):
    with client(keyed.url, "ann") as ann:
        stream_id = chat(ann, "Only for Ann")["id"]
    page.browser.get("about:blank")
    page.browser.get(f"{keyed.url}/#{stream_id}")
    page.wait("#problem", "An API key is needed")
    assert page.texts("#members tr") == []
    page.use_key("wrong")
    page.wait("#health", "not valid")
    page.use_key(KEYS["ann"])
    page.wait(".clean", "Only for Ann")
    page.use_key(KEYS["bob"])
    page.wait("#problem", "No such stream")
    assert "Only for Ann" not in page.browser.page_source
    assert page.browser.execute_script("return localStorage.length + sessionStorage.length") == 0


def test_a_key_sees_its_own_batches_and_can_cancel_and_download_them(page, keyed, tmp_path):
    with openai_client(keyed.url, KEYS["ann"]) as ann:
        batch = submit(ann, [line("a"), endless_line("b")])
    page.open(keyed.url, KEYS["bob"]).wait("#queue-note", "None yet")
    page.use_key(KEYS["ann"])
    page.wait("#batches", "1 of 2")
    page.wait("#usage-facts", "1 for m")
    page.picture("batches")
    assert page.texts("#batches button") == ["Cancel"]
    page.find("#batches button").click()
    page.wait("#batches button", "OutputErrors")
    assert page.texts("#batches td:nth-child(2)") == ["cancelled"]

    saving = {"behavior": "allow", "downloadPath": str(tmp_path)}
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", saving)
    page.find("#batches button").click()
    saved = tmp_path / f"{batch.id}_output.jsonl"
    assert said(json.loads(wait_for(lambda: saved.exists() and saved.read_text(), "the download"))) == "a"
    page.open(keyed.gateways[1].url).wait("#queue-note", "--files-url")


def test_an_image_is_sent_to_a_model_that_sees(page, keyed, tmp_path):
    (picture := tmp_path / "circle.png").write_bytes(circle())
    with keyed.add_engine("--engine", "script", "--model", SEER, "--served-model-name", "seer") as engine:
        page.open(keyed.gateways[1].url).wait("#model", "seer")
        assert not page.find("#images").is_displayed()
        page.find("#model").send_keys("seer")
        page.find("#images").send_keys(str(picture))
        page.send(script="Red.")
        page.wait("#state", "completed")
        stream_id = page.find("#stream-id").get_property("value")
        assert len(job_of(keyed, stream_id)["images"]) == 1
        page.wait("#timings", f"{keyed.metrics_record(stream_id)['prompt_tokens']} / ")
        engine.terminate()


def test_hostile_text_stays_text(page, keyed):
    call = json.dumps({"name": "f", "arguments": {"a": HOSTILE}})
    text = f"<think>{HOSTILE}</think>{HOSTILE}<tool_call>{call}</tool_call>"
    tools = [{"type": "function", "function": {"name": "f"}}]
    with client(keyed.url, "ann") as ann:
        stream_id = chat(ann, text, tools=tools, user=HOSTILE, stop=[HOSTILE + "!"])["id"]
    page.open(keyed.url, KEYS["ann"]).inspect(f' "{stream_id}", ')
    page.wait("#state", "completed")
    assert page.texts(".text") == page.texts(".reasoning") == [HOSTILE]
    assert json.loads(page.texts(".arguments")[0]) == {"a": HOSTILE}
    assert HOSTILE in page.texts("#facts dd")
    page.inspect(HOSTILE)
    page.wait("#problem", "No such stream")
    assert page.texts("img, .hostile") == []
    assert page.browser.title == "Tailrace console"


def test_errors_name_their_cause(page, keyed):
    page.open(keyed.gateways[1].url).send(tools="[{")
    page.wait("#problem", "The tools are not JSON")
    page.send(tools='[{"type": "function"}]')
    page.wait("#problem", "function")
    with client(keyed.gateways[1].url) as http:
        body = {"model": "m", "prompt": "Hi", "engine_options": {"fail_after": 3}}
        page.inspect(http.post("/v1/completions", json=body).headers["X-Request-Id"])
    page.wait("#state", "failed")
    assert "engine_error" in page.texts("#marks li")[-1]


def test_keyboard_and_a_narrow_dark_window(page, keyed):
    def background():
        return page.find("body").value_of_css_property("background-color")

    page.open(keyed.gateways[1].url)
    light = background()
    page.emulate(360, 1700, "dark")
    assert background() != light
    page.fill(script="a" * 300, step="0")
    for _ in range(10):
        page.browser.switch_to.active_element.send_keys(Keys.TAB)
    assert page.browser.switch_to.active_element == page.find("#prompt")
    page.browser.switch_to.active_element.send_keys("Hi", Keys.CONTROL, Keys.ENTER)
    page.wait("#state", "completed")
    overflow = "return document.documentElement.scrollWidth - document.documentElement.clientWidth"
    assert page.browser.execute_script(overflow) == 0
    page.picture("narrow")


def test_a_stream_that_moves_to_another_engine(page, keyed, script_model):
    page.open(keyed.gateways[1].url).send(step="50", max_tokens="100000")
    page.wait(".clean", "Below")
    keyed.add_script_engine(script_model).wait_ready()
    keyed.engines[0].terminate()
    page.wait(".fence", "attempt 1")
    wait_for(lambda: page.texts(".fence ~ .token"), "tokens from the second engine")
    page.find("#cancel").click()
    page.wait("#state", "cancelled")
    assert "The engine left" in "".join(page.texts("#marks li"))
    assert "".join(page.texts(".token")).replace("·", " ") == page.texts(".text")[0]
    page.picture("moved")


def test_a_stop_string_and_then_a_call(page, keyed):
    page.open(keyed.gateways[1].url).find("#example").click()
    page.send(prompt="Weather?", stop="up.\\n\\n")
    page.wait("#state", "completed")
    listed = list(zip(page.texts(".spans code"), page.texts(".spans span"), strict=True))
    place = [text for text, _ in listed].index("·up.↵")
    (_, first), (call, second) = listed[place : place + 2]
    assert (
        first.endswith("may begin a stop string")
        and second.endswith("may begin a marker or a call")
        and call.startswith("<tool_call>")
    )
