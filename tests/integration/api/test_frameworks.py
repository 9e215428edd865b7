"""Agent frameworks, as their users call them."""

from tests.integration.api.helpers import CHAT_TIDE, THINK_SAY_CALL, call


async def test_the_agents_sdk_runs_a_streamed_tool_loop(stack, job, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from openai import AsyncOpenAI

    from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, Runner, function_tool

    script = {"text": f"<think>Need the table.</think>{call(port='Cork')}"}

    @function_tool
    def tide(port: str) -> str:
        """Looks up a tide."""
        script["text"] = "High water is at 06:40."
        return f"06:40 in {port}"

    async with AsyncOpenAI(
        base_url=f"{stack.url}/v1", api_key="x", _strict_response_validation=True
    ) as client:
        agent = Agent(
            name="pilot",
            instructions="Be brief.",
            tools=[tide],
            model=OpenAIResponsesModel("m", client),
            model_settings=ModelSettings(extra_body={"engine_options": script}),
        )
        run = Runner.run_streamed(agent, "High water in Cork?", run_config=RunConfig(tracing_disabled=True))
        names = [event.name async for event in run.stream_events() if event.type == "run_item_stream_event"]
    assert sorted(names) == ["message_output_created", "reasoning_item_created", "tool_called", "tool_output"]
    assert (run.final_output, len(run.raw_responses)) == ("High water is at 06:40.", 2)
    assert "06:40 in Cork" in job(run.last_response_id)["prompt"]


def test_langchain_streams_tool_calls(stack, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    for use_responses_api in (False, True):
        model = ChatOpenAI(
            model="m",
            base_url=f"{stack.url}/v1",
            api_key="x",
            stream_usage=True,
            use_responses_api=use_responses_api,
            extra_body={"engine_options": {"text": THINK_SAY_CALL}},
        )
        first, *chunks = model.bind_tools([CHAT_TIDE]).stream("High water in Cork?")
        message = sum(chunks, first)
        assert [one["args"] for one in message.tool_calls] == [{"port": "Cork"}, {"port": "Cóbh 🌊"}]
        assert message.text == "Checking."
        assert message.usage_metadata["output_tokens"] > 0
