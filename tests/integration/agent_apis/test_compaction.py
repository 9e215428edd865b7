"""Compaction: by its own route, by `context_management`, and by Codex's trigger."""

import base64

import openai
import pytest

from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import database_text, kinds, mill, says, sdk, turn_records, unique

HISTORY = [
    {"role": "developer", "content": "Speak plainly."},
    {"role": "user", "content": "When is the launch?"},
    {"role": "assistant", "content": "It is on Tuesday, " + "and no later, " * 50},
]
NEXT = {"role": "user", "content": "Go on."}


def test_the_route_returns_an_item_that_only_its_team_can_use(site, client, elsewhere, prompts_of):
    summary = unique()
    compacted = client.responses.compact(input=HISTORY, **says(f"<think>Hm.</think>{summary}"))
    (item,) = compacted.output
    assert summary not in item.encrypted_content and summary not in database_text(site)
    assert summary.encode() not in base64.urlsafe_b64decode(item.encrypted_content.partition(".")[2])
    assert "Tuesday" in prompts_of(compacted.id)[0]
    assert compacted.usage.output_tokens == turn_records(site, compacted.id, 1)[0]["completion_tokens"]
    for kept in ([], HISTORY):
        later = elsewhere.responses.create(input=[*kept, item.model_dump(), NEXT], **says("Yes."))
        prompt = prompts_of(later.id)[0]
        assert summary in prompt and "When is the launch?" in prompt and "Tuesday" not in prompt
        assert prompt.count("Speak plainly.") == 1
    damaged = item.model_dump() | {"encrypted_content": item.encrypted_content[:-9]}
    for caller, sent in ((sdk(site.url, "other"), item.model_dump()), (client, damaged)):
        with pytest.raises(openai.BadRequestError) as refusal:
            caller.responses.create(model="m", input=[sent, NEXT])
        assert refusal.value.code == "invalid_encrypted_content"


def test_a_trigger_gets_exactly_one_item_and_the_users_messages_before_it_stay(client, prompts_of):
    events = list(
        client.responses.create(
            input=[*HISTORY, {"type": "compaction_trigger"}],
            tools=[mill()],
            store=False,
            stream=True,
            **says("Short."),
        )
    )
    (item,) = (event.item for event in events if event.type == "response.output_item.done")
    assert item.type == "compaction" and events[-1].response.output == [item]
    assert "Short." not in "".join(event.model_dump_json() for event in events)
    later = client.responses.create(input=[*HISTORY[:2], item.model_dump(), NEXT], **says("Yes."))
    prompt = prompts_of(later.id)[0]
    assert prompt.count("When is the launch?") == 1 and prompt.index("launch") < prompt.index("Short.")


@pytest.mark.parametrize("background", [False, True])
def test_context_management_compacts_only_past_its_threshold(client, prompts_of, background):
    def ask(threshold, turns, **fields):
        management = [{"type": "compaction", "compact_threshold": threshold}]
        events = client.responses.create(
            context_management=management, background=background, stream=True, **says(*turns), **fields
        )
        return list(events)[-1].response

    first = ask(1000, ["Fine."], input=[*HISTORY, NEXT])
    assert kinds(first) == ["message"]
    second = ask(150, ["Launch soon.", "Answer."], input="And then?", previous_response_id=first.id)
    assert kinds(second) == ["compaction", "message"] and second.output_text == "Answer."
    third = ask(150, ["End."], input="Last.", previous_response_id=second.id)
    assert kinds(third) == ["message"]
    for prompt in (prompts_of(second.id)[1], prompts_of(third.id)[0]):
        assert "Launch soon." in prompt and "And then?" in prompt and "Tuesday" not in prompt


def test_a_tool_loop_compacts_between_its_turns(client, prompts_of):
    turns = says(tool_call("repeat", text="flow ", times=900), "It flows.", "Done.")
    management = [{"type": "compaction", "compact_threshold": 800}]
    response = client.responses.create(
        input="Go.", tools=[mill(allowed_tools=["repeat"])], context_management=management, **turns
    )
    assert kinds(response) == ["mcp_list_tools", "mcp_call", "compaction", "message"]
    last = prompts_of(response.id)[2]
    assert "It flows." in last and "Repeats a text." in last and "flow flow" not in last


def test_a_summary_that_is_empty_or_blocked_replaces_nothing(site, client):
    with pytest.raises(openai.InternalServerError, match="no summary"):
        client.responses.compact(input=HISTORY, **says("<think>Hm.</think>"))
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk(site.url, "guarded").responses.compact(input=HISTORY, **says("About a heron."))
    assert refusal.value.code == "content_filter"
