"""The OpenAI Agents SDK, with its sessions, its WebSocket transport and its hosted MCP tool."""

import openai
import pytest

from tests.harness import wait_for
from tests.harness.mcp_server import tool_call
from tests.integration.agent_apis.support import answers_begun, mill, unique

SUMMARY = "They spoke of tides."


@pytest.fixture(scope="module")
def agents():
    """The SDK, which takes seconds to import."""
    import agents

    agents.set_tracing_disabled(True)
    return agents


@pytest.fixture
async def api(site):
    async with openai.AsyncOpenAI(
        base_url=f"{site.url}/v1", api_key="mill", max_retries=0, _strict_response_validation=True
    ) as api:
        yield api


@pytest.fixture
def config(agents, api):
    return agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=api))


def scripted(agents, script, tools=(), **settings):
    """An agent whose model follows `script`, as that is at each request."""
    settings = agents.ModelSettings(extra_body={"engine_options": script}, **settings)
    return agents.Agent(name="pilot", model="m", tools=list(tools), model_settings=settings)


def pilot(agents, **settings):
    """An agent that looks up a tide once, and from then on says what it has found."""
    script = {"text": f"<think>I need the table.</think>{tool_call('tide', port='Cork')}"}

    @agents.function_tool
    def tide(port: str) -> str:
        script["text"] = "It is at dawn."
        return f"06:40 in {port}"

    return scripted(agents, script, [tide], **settings)


async def test_a_session_is_kept_in_a_conversation(agents, api, config, prompts_of):
    agent, session = pilot(agents), agents.OpenAIConversationsSession(openai_client=api)
    await agents.Runner.run(agent, "When is high water?", session=session, run_config=config)
    later = agents.OpenAIConversationsSession(conversation_id=session.session_id, openai_client=api)
    run = await agents.Runner.run(agent, "Say it again.", session=later, run_config=config)
    (prompt,) = prompts_of(run.last_response_id)
    assert [prompt.count(text) for text in ("When is high water?", "06:40 in Cork", "at dawn")] == [1, 1, 1]
    assert (await later.pop_item())["content"][0]["text"] == "It is at dawn."
    assert [item.get("role", item["type"]) for item in await session.get_items()] == [
        *("user", "reasoning", "function_call", "function_call_output", "assistant", "user")
    ]
    conversation_id = session.session_id
    await session.clear_session()
    with pytest.raises(openai.NotFoundError):
        await api.conversations.retrieve(conversation_id)


async def test_a_run_goes_on_in_a_conversation_that_it_names(agents, api, config, prompts_of):
    agent, conversation = pilot(agents), await api.conversations.create()
    for question in ("When is high water?", "Say it again."):
        run = await agents.Runner.run(agent, question, conversation_id=conversation.id, run_config=config)
    (prompt,) = prompts_of(run.last_response_id)
    assert [prompt.count(text) for text in ("When is high water?", "06:40 in Cork", "at dawn")] == [1, 1, 1]


@pytest.mark.parametrize("store", [True, False])
async def test_two_runs_share_one_websocket(agents, site, prompts_of, store):
    agent, (sockets, requests) = pilot(agents, store=store), answers_begun(site)
    async with agents.responses_websocket_session(base_url=f"{site.url}/v1", api_key="mill") as socket:
        first = socket.run_streamed(agent, "When is high water?", auto_previous_response_id=True)
        events = [event.data async for event in first.stream_events() if event.type == "raw_response_event"]
        second = await socket.run(agent, "Say it again.", previous_response_id=first.last_response_id)
    streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert streamed == first.final_output == second.final_output == "It is at dawn."
    (prompt,) = prompts_of(second.last_response_id)
    assert [prompt.count(text) for text in ("When is high water?", "06:40 in Cork", "at dawn")] == [1, 1, 1]
    assert answers_begun(site) == [sockets + 1, requests]


@pytest.fixture(scope="module")
def summarizer(site, script_model):
    """The SDK compacts only with a model whose name looks like one of OpenAI's."""
    flags = ["--engine", "script", "--model", script_model, "--served-model-name", "gpt-m"]
    engine = site.add_engine(*flags, "--script-text", SUMMARY)
    engine.wait_ready()
    yield "gpt-m"
    engine.terminate()


@pytest.mark.parametrize("mode", ["previous_response_id", "input"])
async def test_a_session_compacts_itself(agents, api, client, config, prompts_of, summarizer, mode):
    wait_for(lambda: summarizer in [model.id for model in client.models.list()], "the model to be listed")
    agent, kept = pilot(agents), agents.SQLiteSession(unique())
    session = agents.OpenAIResponsesCompactionSession(
        kept.session_id,
        kept,
        client=api,
        model=summarizer,
        compaction_mode=mode,
        should_trigger_compaction=lambda known: len(known["compaction_candidate_items"]) > 3,
    )
    await agents.Runner.run(agent, "When is high water?", session=session, run_config=config)
    assert (await session.get_items())[-1]["type"] == "compaction"
    run = await agents.Runner.run(agent, "Say it again.", session=session, run_config=config)
    kept.close()
    (prompt,) = prompts_of(run.last_response_id)
    assert SUMMARY in prompt and "Say it again." in prompt and "06:40 in Cork" not in prompt


async def test_a_hosted_mcp_tool(agents, config, mcp, prompts_of):
    key = unique()
    script = {"turns": [tool_call("write", key=key), "It is open."]}
    agent = scripted(agents, script, [agents.HostedMCPTool(mill(server_url=mcp.url))])
    run = agents.Runner.run_streamed(agent, "Open it.", run_config=config)
    names = [event.name async for event in run.stream_events() if event.type == "run_item_stream_event"]
    assert names == ["mcp_list_tools", "tool_called", "message_output_created"]
    assert run.final_output == "It is open."

    script["turns"] = ["Yes."]
    history = [*run.to_input_list(), {"role": "user", "content": "Is it?"}]
    later = await agents.Runner.run(agent, history, run_config=config)
    assert f"write {key} number 1" in prompts_of(later.last_response_id)[0]
    assert mcp.calls["write", key] == 1


@pytest.mark.parametrize("approve", [True, False])
@pytest.mark.parametrize("decider", ["callback", "person"])
async def test_a_hosted_mcp_tool_waits_for_approval(agents, config, mcp, prompts_of, decider, approve):
    key = unique()
    script = {"turns": [tool_call("write", key=key)]}

    def decide(request=None):
        assert mcp.calls["write", key] == 0
        script["turns"] = ["That is settled."]
        return {"approve": approve}

    tool = agents.HostedMCPTool(mill(require_approval="always"), decide if decider == "callback" else None)
    agent = scripted(agents, script, [tool])
    run = await agents.Runner.run(agent, "Open it.", run_config=config)
    if decider == "person":
        (asked,), state = run.interruptions, run.to_state()
        (state.approve if decide()["approve"] else state.reject)(asked)
        run = await agents.Runner.run(agent, state, run_config=config)
    assert (run.final_output, mcp.calls["write", key]) == ("That is settled.", int(approve))
    assert (f"write {key} number 1" in prompts_of(run.last_response_id)[0]) == approve
