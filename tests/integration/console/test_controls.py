"""Buttons act on what is shown, and the page keeps what its user has done."""

from tests.harness import wait_for
from tests.integration.console.support import KEYS, chat, running


def tokens_still_come(page):
    count = len(page.texts(".token"))
    wait_for(lambda: len(page.texts(".token")) > count + 3, "more tokens")
    assert page.texts("#state") == ["running"]


def test_cancel_and_send_leave_a_hidden_stream_alone(page, keyed, ann):
    finished = chat(ann, "Over")["id"]
    hidden = page.open(keyed.url, KEYS["ann"]).send_endless()
    page.inspect(finished)
    page.wait("#state", "completed")
    assert not page.find("#cancel").is_enabled()
    with running(ann) as other:
        page.inspect(other)
        page.wait("#state", "running")
        page.picture("unseen")
        page.find("#cancel").click()
        page.wait("#state", "cancelled")
        assert keyed.metrics_record(other)["error_code"] == "client_cancelled"
    page.send(script="Another")
    page.wait(".clean", "Another")
    wait_for(lambda: page.texts("#unseen button") == ["Show", "Cancel"])
    page.find("#unseen button").click()
    page.wait("#state", "running")
    assert (page.value("#stream-id"), page.texts("#unseen li")) == (hidden, [])
    tokens_still_come(page)
    page.find("#cancel").click()
    page.wait("#state", "cancelled")


def test_only_its_key_cancels_a_stream(keyed, ann, bob):
    with running(ann) as stream_id:
        assert bob.post(f"/console/streams/{stream_id}/cancel").status_code == 404
    assert keyed.metrics_record(stream_id)["error_code"] == "client_disconnected"


def test_only_a_request_that_is_taken_replaces_the_running_one(page, keyed):
    first = page.open(keyed.gateways[1].url).send_endless()
    for tools, message in [("[{", "The tools are not JSON"), ('[{"type": "function"}]', "function")]:
        page.send(tools=tools)
        page.wait("#problem", message)
        assert page.value("#stream-id") == first
        tokens_still_come(page)
    page.send(tools="", script="Next")
    page.wait(".clean", "Next")
    assert page.texts("#problem") == [""]
    assert keyed.metrics_record(first)["status"] == "cancelled"


def test_back_and_forward(page, keyed, ann):
    older = chat(ann, "Older")["id"]
    page.open(keyed.url, KEYS["ann"]).inspect(older)
    page.wait(".clean", "Older")
    page.send(script="Newer")
    page.wait(".clean", "Newer")
    page.browser.back()
    page.wait(".clean", "Older")
    page.browser.back()
    wait_for(page.find("#empty").is_displayed)
    assert (page.texts(".clean"), page.value("#stream-id"), page.value("#script")) == ([], "", "Newer")
    page.browser.forward()
    page.wait(".clean", "Older")


def test_the_total_runs_while_a_stream_stalls(page, keyed, ann):
    with running(ann, step_ms=30_000) as stream_id:
        page.open(keyed.url, KEYS["ann"]).inspect(stream_id)
        page.wait("#state", "running")
        before = page.timing("Total")
        wait_for(lambda: page.timing("Total") > before + 300, "the total to grow")
        assert page.texts(".token") == []


def test_the_form_outlasts_its_engine(page, keyed, script_model):
    flags = ("--engine", "script", "--model", script_model, "--served-model-name", "z", "--drain-timeout", 0)
    with keyed.add_engine(*flags) as engine:
        page.open(keyed.gateways[1].url).wait("#model", "z")
        page.find("#model").send_keys("z")
        page.find("#script").send_keys("Half")
        engine.terminate()
        page.wait("#model", "z (not served now)")
        # The field has neither vanished nor lost the focus.
        page.browser.switch_to.active_element.send_keys(" and half")
        page.send()
        engine.restart()
        page.wait("#state", "completed")
        assert (page.texts(".text"), page.value("#model")) == (["Half and half"], "z")
        assert "z (chat)" in page.texts("#facts dd")
        engine.terminate()
