"""The Responses API, through the strict OpenAI SDK and against the Open Responses schema."""

import json
import re

import openai
import pytest

from tests.harness import wait_for
from tests.harness.models import SCRIPT_CONTEXT
from tests.integration.api.helpers import (
    ASK,
    CHAT_TIDE,
    ENDLESS,
    FLAT_TIDE,
    HARD_TEXT,
    PORT,
    THINK_SAY_CALL,
    body_for,
    call,
    chat_prompt,
    says,
    sse,
)

PATH = "/v1/responses"
EDIT = {
    "type": "custom",
    "name": "edit",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}


def without_ids(response):
    return re.sub(r'"(id|call_id|created_at|completed_at)": [^,]+', "", json.dumps(response.to_dict()))


@pytest.fixture
def respond(client):
    """The whole answer, once the stream, its deltas and the stored copy have said the same."""

    def both(**request):
        request = {"model": "m", "input": "High water?", **request}
        with client.responses.stream(**request) as stream:
            snapshots = list(stream)
        events = list(client.responses.retrieve(snapshots[0].response.id, stream=True))
        assert [event.type for event in events] == [event.type for event in snapshots]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        streamed = events[-1].response
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == streamed.output
        for item in streamed.output:
            own = [event for event in events if getattr(event, "item_id", None) == item.id]
            text = "".join(event.delta for event in own if event.type.endswith(".delta"))
            assert json.dumps(text) in json.dumps(item.to_dict())
        assert client.responses.retrieve(streamed.id) == streamed
        whole = client.responses.create(**request)
        assert without_ids(whole) == without_ids(streamed)
        return whole

    return both


def test_text(respond, http, job):
    answer = respond(instructions="Be brief.", metadata={"k": "v"}, temperature=0.5, **says(HARD_TEXT))
    assert (answer.status, answer.output_text) == ("completed", HARD_TEXT)
    assert (answer.instructions, answer.metadata, answer.temperature) == ("Be brief.", {"k": "v"}, 0.5)
    assert answer.created_at <= answer.completed_at < answer.created_at + 600
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "High water?"}]
    assert job(answer.id)["prompt"] == chat_prompt(http, messages)


def test_reasoning_text_and_calls(respond):
    reasoning, message, *calls = respond(tools=[FLAT_TIDE], **says(THINK_SAY_CALL)).output
    assert (reasoning.summary[0].text, message.content[0].text) == ("Need the table.", "Checking.")
    assert [json.loads(one.arguments)["port"] for one in calls] == ["Cork", "Cóbh 🌊"]


def test_the_order_of_events(http):
    body = body_for(PATH, 99, stream=True, tools=[FLAT_TIDE], engine_options={"text": THINK_SAY_CALL})
    events = list(sse(http.post(PATH, json=body)))
    assert all(event.name == event.json["type"] and event.id is None for event in events)
    expected = (
        "created in_progress "
        "output_item.added reasoning_summary_part.added (reasoning_summary_text.delta )+"
        "reasoning_summary_text.done reasoning_summary_part.done output_item.done "
        "output_item.added content_part.added (output_text.delta )+"
        "output_text.done content_part.done output_item.done "
        "(output_item.added (function_call_arguments.delta )+"
        "function_call_arguments.done output_item.done ){2}"
        "completed"
    )
    assert re.fullmatch(expected, " ".join(event.name.removeprefix("response.") for event in events))


ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "tide"}]}
NAMESPACE = {"type": "namespace", "name": "harbour", "description": "Harbour tools.", "tools": [FLAT_TIDE]}


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"tools": [FLAT_TIDE, EDIT, {"type": "web_search"}], "tool_choice": ALLOWED}, "completed"),
        (
            {"tools": [NAMESPACE], "reasoning": {"effort": "minimal"}, "text": {"verbosity": "low"}},
            "completed",
        ),
        ({"background": True, "top_logprobs": 2, "text": {"format": {"type": "json_object"}}}, "completed"),
        ({"tools": [CHAT_TIDE], "max_output_tokens": 25}, "incomplete"),
        ({"engine_options": {"fail_after": 3, "step_ms": 5}}, "failed"),
    ],
)
def test_events_and_objects_follow_open_responses(http, conform, fields, status):
    body = body_for(PATH, 99, stream=True, engine_options={"text": THINK_SAY_CALL}) | fields
    events = [event.json for event in sse(http.post(PATH, json=body))]
    for event in events:
        conform(event)
    assert events[-1]["type"] == f"response.{status}"
    stored = http.get(f"{PATH}/{events[0]['response']['id']}").json()
    assert stored == events[-1]["response"]
    for item in http.get(f"{PATH}/{stored['id']}/input_items").json()["data"]:
        conform(item, "ItemField")


def test_the_token_limit(respond):
    answer = respond(max_output_tokens=5)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (answer.output[0].status, answer.usage.output_tokens) == ("incomplete", 5)


def test_an_empty_answer_has_a_message(respond):
    assert [item.content[0].text for item in respond(**says("")).output] == [""]


def test_logprobs(respond):
    answer = respond(include=["message.output_text.logprobs"], top_logprobs=1, **says("one two"))
    assert [entry.token for entry in answer.output[0].content[0].logprobs] == ["one", " two"]


def test_a_json_schema_is_echoed(respond):
    asked = {"type": "json_schema", "name": "port", "schema": PORT, "strict": True}
    assert respond(text={"format": asked}, **says("{}")).text.format.schema_ == PORT


@pytest.mark.parametrize(
    "choice", [{"type": "function", "name": "tide"}, {"type": "function", "function": {"name": "tide"}}]
)
def test_tool_choice_is_always_echoed_flat(http, choice):
    body = body_for(
        PATH, 99, tools=[FLAT_TIDE], tool_choice=choice, engine_options={"text": call(port="Cork")}
    )
    whole = http.post(PATH, json=body).json()
    events = [event.json for event in sse(http.post(PATH, json=body | {"stream": True}))]
    copies = [whole, http.get(f"{PATH}/{whole['id']}").json()]
    copies += [event["response"] for event in events if "response" in event]
    assert [copy["tool_choice"] for copy in copies] == [{"type": "function", "name": "tide"}] * 5


def test_a_custom_tool_gets_plain_text_and_its_call_is_remembered(respond, client, job):
    answer = respond(tools=[EDIT], **says(call("edit", input=HARD_TEXT)))
    (item,) = answer.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "edit", HARD_TEXT)
    output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Edited."}
    after = client.responses.create(
        model="m", previous_response_id=answer.id, input=[output], tools=[EDIT], **says("!")
    )
    prompt = job(after.id)["prompt"]
    assert "start: /.+/" in prompt
    assert call("edit", input=HARD_TEXT) in prompt
    assert len(list(client.responses.input_items.list(after.id))) == 3


def test_namespaces_come_back_on_their_calls(respond, job):
    alone = respond(tools=[NAMESPACE, {"type": "web_search"}], **says(call(port="Cork")))
    assert (alone.output[0].namespace, alone.output[0].name) == ("harbour", "tide")
    assert "web_search" not in job(alone.id)["prompt"]
    shared = respond(tools=[NAMESPACE, FLAT_TIDE], **says(call("harbour__tide") + call("tide")))
    assert [(item.namespace, item.name) for item in shared.output] == [("harbour", "tide"), (None, "tide")]
    assert '"harbour__tide"' in job(shared.id)["prompt"]


def test_items_make_the_same_prompt_as_chat(client, http, job):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        *ASK,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}], "content": None},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": "Cork"}'},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "06:40"}]},
    ]
    called = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Cork"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": "Checking.", "reasoning": "Look.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "a", "content": "06:40"},
    ]
    answer = client.responses.create(model="m", input=items, tools=[FLAT_TIDE], **says("!"))
    assert job(answer.id)["prompt"] == chat_prompt(http, messages, tools=[CHAT_TIDE])


def test_auto_truncation_drops_the_oldest_turns_only(client, http, job):
    long = [{"role": "user", "content": "tide " * SCRIPT_CONTEXT}, {"role": "assistant", "content": "Yes."}]
    system, rest = (
        [{"role": "system", "content": "Be brief."}],
        [*ASK, {"role": "assistant", "content": "Dawn."}, *ASK],
    )
    answer = client.responses.create(model="m", input=system + long + rest, truncation="auto", **says("!"))
    assert job(answer.id)["prompt"] == chat_prompt(http, system + rest)


def test_a_conversation_has_its_older_turns(client, http, job):
    first = client.responses.create(model="m", instructions="Only now.", input="One?", **says("One."))
    second = client.responses.create(model="m", previous_response_id=first.id, input="Two?", **says("Two."))
    third = client.responses.create(
        model="m", previous_response_id=second.id, input="Three?", **says("Three.")
    )
    texts = ["One?", "One.", "Two?", "Two.", "Three?"]
    messages = [{"role": "user" if "?" in text else "assistant", "content": text} for text in texts]
    assert job(third.id)["prompt"] == chat_prompt(http, messages)

    page = client.responses.input_items.list(third.id, limit=2)
    assert (len(page.data), page.has_more) == (2, True)
    assert [item.content[0].text for item in page] == texts[::-1]
    in_order = list(client.responses.input_items.list(third.id, limit=3, order="asc"))
    assert [item.id for item in in_order] == [item.id for item in page][::-1]
    assert in_order[3].id == second.output[0].id


def test_stored_items_can_be_referred_to(client, http, job):
    first = client.responses.create(model="m", input=ASK, **says("Dawn."))
    items = [*ASK, {"type": "item_reference", "id": first.output[0].id}, *ASK]
    second = client.responses.create(model="m", input=items, **says("!"))
    assert job(second.id)["prompt"] == chat_prompt(
        http, [*ASK, {"role": "assistant", "content": "Dawn."}, *ASK]
    )
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="m", input=items)


def test_what_is_not_stored_is_not_found(client):
    unstored = client.responses.create(model="m", input="a", store=False, **says("b"))
    deleted = client.responses.create(model="m", input="a", **says("b"))
    client.responses.delete(deleted.id)
    for response_id in (unstored.id, deleted.id, "resp_nonsense"):
        for use in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                use(response_id)
        with pytest.raises(openai.NotFoundError) as refusal:
            client.responses.create(model="m", input="c", previous_response_id=response_id)
        assert refusal.value.param == "previous_response_id"


def test_a_background_response_can_be_polled(client):
    queued = client.responses.create(model="m", input="a", background=True, **says(HARD_TEXT))
    assert (queued.status, queued.output) == ("queued", [])
    wait_for(lambda: client.responses.retrieve(queued.id).status == "completed")
    assert client.responses.cancel(queued.id).output_text == HARD_TEXT


def test_a_background_response_can_be_followed_and_cancelled(client, stack):
    request = {"model": "m", "input": "a", "extra_body": {"engine_options": ENDLESS}}
    with client.responses.create(**request, background=True, stream=True) as stream:
        seen = [next(stream) for _ in range(8)]
    response_id = seen[0].response.id
    assert [event.response.status for event in seen[:3]] == ["queued", "queued", "in_progress"]
    assert client.responses.retrieve(response_id).status == "in_progress"
    with pytest.raises(openai.BadRequestError):
        client.responses.create(**request, previous_response_id=response_id)

    with client.responses.retrieve(response_id, stream=True, starting_after=5) as stream:
        assert [next(stream), next(stream)] == seen[6:]
        cancelled = client.responses.cancel(response_id)
        assert list(stream)[-1].response == cancelled
    assert cancelled.status == "cancelled"
    assert cancelled.output_text.startswith(seen[5].delta)
    assert client.responses.cancel(response_id) == cancelled
    assert stack.metrics_record(response_id)["status"] == "cancelled"


def test_the_sdk_helper_resumes_a_response(client):
    queued = client.responses.create(model="m", input="a", background=True, **says(HARD_TEXT))
    with client.responses.stream(response_id=queued.id, starting_after=5) as stream:
        assert next(iter(stream)).sequence_number == 6
        assert stream.get_final_response().output_text == HARD_TEXT


def test_only_background_responses_can_be_cancelled(client):
    with pytest.raises(openai.BadRequestError):
        client.responses.cancel(client.responses.create(model="m", input="a", **says("b")).id)


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
@pytest.mark.parametrize("how", ["previous_response_id", "item_reference", "background", "truncation"])
def test_tools_that_an_item_added_stay_in_the_conversation(client, kind, how):
    calls = says(call(port="Cork"))
    items = [{"type": kind, "tools": [FLAT_TIDE]}, *ASK]
    if how == "truncation":
        items.insert(1, {"role": "user", "content": "tide " * SCRIPT_CONTEXT})
    first = client.responses.create(model="m", input=items, truncation="auto", **calls)
    added, *_ = client.responses.input_items.list(first.id, order="asc")
    assert (added.type, added.tools[0].name) == (kind, "tide") and "param" not in added.to_dict()
    resumed_from = {"input": ASK, "previous_response_id": first.id, "background": how == "background"}
    if how == "item_reference":
        resumed_from = {"input": [{"type": "item_reference", "id": added.id}, *ASK]}
    second = client.responses.create(model="m", **resumed_from, **calls)
    *_, last = client.responses.retrieve(second.id, stream=True)
    assert [(item.type, item.name) for item in last.response.output] == [("function_call", "tide")]


def test_the_latest_item_defines_a_tool(client):
    response = None
    for description in ("Old.", "New."):
        added = {"type": "additional_tools", "tools": [FLAT_TIDE | {"description": description}]}
        response = client.responses.create(
            model="m", input=[added, *ASK], previous_response_id=response and response.id, **says("!")
        )
    assert [tool.description for tool in response.tools] == ["New."]


def test_a_configuration_update_holds_for_later_turns(client, job):
    shape = {"type": "json_schema", "name": "port", "schema": PORT}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "text": {"format": shape}}
    asked = {"model": "m", "reasoning": {"effort": "high"}, **says("{}")}
    first = client.responses.create(input=[update, *ASK], **asked)
    second = client.responses.create(input=ASK, previous_response_id=first.id, **asked)
    sent = job(second.id)
    assert sent["prompt"].endswith("<think>\n\n</think>\n\n") and sent["constraint"]["json_schema"] == PORT
    assert client.responses.input_items.list(second.id, order="asc").data[0].reasoning.effort == "none"


def test_input_tokens_are_counted_as_the_response_would_count_them(client):
    first = client.responses.create(model="m", input="One?", **says("One."))
    long = [{"role": "user", "content": "tide " * SCRIPT_CONTEXT}, *ASK]
    for request in (
        {"input": "x"},
        {
            "input": "Two?",
            "previous_response_id": first.id,
            "instructions": "Be brief.",
            "tools": [FLAT_TIDE],
        },
        {"input": long, "truncation": "auto"},
    ):
        used = client.responses.create(model="m", **request, **says("!")).usage.input_tokens
        assert client.responses.input_tokens.count(model="m", **request).input_tokens == used
    assert client.responses.input_tokens.count(model="m", input=long).input_tokens > SCRIPT_CONTEXT
