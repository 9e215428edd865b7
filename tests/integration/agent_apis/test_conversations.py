"""Conversations, through OpenAI's SDK."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import wait_for
from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import database_text, ended, mill, says, sdk, send, unique


def user(text):
    return {"role": "user", "content": text}


def texts(client, conversation_id):
    items = client.conversations.items.list(conversation_id, order="asc", limit=2)
    return [item.content[0].text if item.type == "message" else item.type for item in items]


def test_responses_read_and_extend_a_conversation_on_any_gateway(client, elsewhere, prompts_of):
    made = client.conversations.create(items=[user("One.")], metadata={"topic": "weirs"})
    assert elsewhere.conversations.retrieve(made.id) == made and abs(made.created_at - time.time()) < 600
    first = elsewhere.responses.create(
        conversation=made.id, input="Two.", instructions="Brief.", **says("Three.")
    )
    assert first.conversation.id == made.id
    added = client.conversations.items.create(made.id, items=[user("Four.")])
    turns = says(tool_call("read", key=unique()), "Six.")
    queued = client.responses.create(
        conversation={"id": made.id}, input="Five.", tools=[mill()], background=True, **turns
    )
    ended(client, queued.id)
    assert texts(elsewhere, made.id) == [
        "One.",
        "Two.",
        "Three.",
        "Four.",
        "Five.",
        "mcp_list_tools",
        "mcp_call",
        "Six.",
    ]
    prompt = prompts_of(queued.id)[0]
    assert (
        "Brief." not in prompt
        and sorted(["One.", "Two.", "Three.", "Four."], key=prompt.index)[-1] == "Four."
    )
    assert client.conversations.items.retrieve(added.data[0].id, conversation_id=made.id) == added.data[0]
    assert client.conversations.update(made.id, metadata={"a": "b"}).metadata == {"a": "b"}
    assert elsewhere.conversations.retrieve(made.id).metadata == {"a": "b"}


def test_a_deleted_item_is_gone_and_the_others_keep_their_ids(site, client, prompts_of):
    asked, answer, last = unique(), unique(), unique()
    made = client.conversations.create(items=[user(asked), user("Kept.")])
    client.responses.create(conversation=made.id, input="Two.", **says(answer))
    before = list(client.conversations.items.list(made.id, order="asc"))
    for item in (before[-1], before[0]):
        assert client.conversations.items.delete(item.id, conversation_id=made.id).id == made.id
    assert list(client.conversations.items.list(made.id, order="asc")) == before[1:-1]
    with pytest.raises(openai.NotFoundError):
        client.conversations.items.delete(before[0].id, conversation_id=made.id)
    later = client.responses.create(conversation=made.id, input=last, **says("End."))
    assert asked not in database_text(site) and answer not in prompts_of(later.id)[0]
    client.responses.delete(later.id)
    assert texts(client, made.id) == ["Kept.", "Two."]


def test_responses_at_once_never_mix_their_items(site, client):
    made = client.conversations.create()

    def ask(number):
        other = sdk(site.gateways[number % 2].url).with_options(max_retries=number % 3 * 20)
        try:
            other.responses.create(
                conversation=made.id, input=f"Ask {number}", **says(f"Say {number}", step_ms=20)
            )
        except openai.ConflictError as refusal:
            assert refusal.code == "conversation_locked"
            return None
        return number

    with ThreadPoolExecutor(6) as pool:
        answered = set(pool.map(ask, range(6))) - {None}
    said = texts(client, made.id)
    assert answered >= {1, 2, 4, 5}
    assert sorted(zip(said[::2], said[1::2], strict=True)) == [
        (f"Ask {n}", f"Say {n}") for n in sorted(answered)
    ]


def test_a_running_response_locks_it_and_a_failed_or_unstored_one_adds_nothing(site, client):
    made, private = client.conversations.create(items=[user("One.")]), unique()
    slow = client.responses.create(
        conversation=made.id, input="Slow.", background=True, **says("A b c", step_ms=30_000)
    )
    with pytest.raises(openai.ConflictError):
        client.conversations.items.create(made.id, items=[user("Early.")])
    client.responses.create(conversation=made.id, input=private, store=False, **says("No."))
    client.responses.cancel(slow.id)
    with pytest.raises(openai.InternalServerError):
        client.responses.create(conversation=made.id, input="Fails.", **says("A b c", fail_after=1))
    client.responses.create(conversation=made.id, input="Two.", **says("Three."))
    assert texts(client, made.id) == ["One.", "Two.", "Three."] and private not in database_text(site)


def test_it_belongs_to_its_team_and_can_be_deleted(site, client):
    text = unique()
    made = client.conversations.create(items=[user(text)])
    response = client.responses.create(conversation=made.id, input="Two.", **says("Three."))
    path = f"/v1/conversations/{made.id}"
    for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/items")):
        assert send(site.url, path + suffix, "other", method).status_code == 404
    assert (
        send(site.url, "/v1/responses", "other", model="m", input="Hi", conversation=made.id).status_code
        == 404
    )
    both = send(site.url, "/v1/responses", model="m", conversation=made.id, previous_response_id=response.id)
    assert (both.status_code, both.json()["error"]["param"]) == (400, "conversation")
    assert client.conversations.delete(made.id).deleted
    assert send(site.url, path, method="GET").status_code == 404 and text not in database_text(site)
    assert client.responses.retrieve(response.id).output_text == "Three."


def test_input_rules_apply_to_items(site):
    guarded = sdk(site.url, "guarded")
    made = guarded.conversations.create(items=[user("My secret plan.")])
    with pytest.raises(openai.BadRequestError, match="codename"):
        guarded.conversations.items.create(made.id, items=[user("A heron.")])
    assert texts(guarded, made.id) == ["My [token] plan."]


def test_a_conversation_expires_after_its_last_change(site, client):
    text = unique()
    made = client.conversations.create(items=[user(text)])
    site.sql("UPDATE conversations SET changed_ms = 1 WHERE id = :id", id=made.id)
    with pytest.raises(openai.NotFoundError):
        client.conversations.retrieve(made.id)
    wait_for(lambda: text not in database_text(site), interval=0.5)
