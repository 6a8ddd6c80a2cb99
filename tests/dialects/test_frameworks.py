"""Agent frameworks, unchanged but for their base URL."""

import asyncio
import base64

import agents
import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.dialects.harnesses import call_text
from tests.support.media import data_url, noise_image
from tests.support.served import assert_exact

CITIES = ["Oslo", "Bërn", "Rome", "Lima", "Kyiv"]
SCRIPT = [
    f"<think>\nOslo first.\n</think>\n\nLooking.\n{call_text('weather', city='Oslo', days=1)}",
    f"{call_text('weather', city='Bërn', days=2)}\n{call_text('weather', city='Rome', days=2)}",
    call_text("radar", city="Rome"),
    f"<think>\nMore.\n</think>\n\n{call_text('weather', city='Lima', days=3)}",
    call_text("weather", city="Kyiv", days=3),
    '{"sky": "clear"}',
]


class Forecast(BaseModel):
    sky: str


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    agents.set_tracing_disabled(True)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
async def rollout(start, engine):
    api = await start(api_key="operator")
    created = await api.call("POST", "/rollouts", {})
    engine.script(*SCRIPT)
    asked = []

    def weather(city: str, days: int) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"Dry in {city} for {days} days."

    async def check():
        (sample,) = await api.samples(created["id"])
        assert (len(sample["turns"]), sorted(asked)) == (len(SCRIPT), sorted(CITIES))
        assert_exact(sample, engine.completed[-1], engine)
        return sample

    return created, weather, check


@pytest.mark.parametrize("how", ["chat", "responses", "previous_response_id"])
async def test_the_openai_agents_sdk(rollout, how, stream):
    created, weather, check = rollout

    def radar(city: str):
        """A rain map."""
        return "No map." if how == "chat" else agents.ToolOutputImage(image_url=data_url(noise_image(0), "image/png"))

    client = openai.AsyncOpenAI(base_url=created["base_url"], api_key=created["api_key"])
    agent = agents.Agent(
        name="Forecaster",
        instructions="Use the tools.",
        model=(agents.OpenAIChatCompletionsModel if how == "chat" else agents.OpenAIResponsesModel)("m", client),
        tools=[agents.function_tool(weather), agents.function_tool(radar)],
        output_type=Forecast,
    )
    options = {"auto_previous_response_id": how == "previous_response_id"}
    async with client:
        if stream:
            result = agents.Runner.run_streamed(agent, "Where is it dry?", **options)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Where is it dry?", **options)
    assert result.final_output == Forecast(sky="clear")
    assert len((await check())["media"]) == (how != "chat")


@pytest.mark.parametrize("how", ["chat", "responses", "messages"])
async def test_langchain(rollout, how, stream):
    created, weather, check = rollout

    def radar(city: str):
        """A rain map."""
        return [{"type": "image", "base64": base64.b64encode(noise_image(0)).decode(), "mime_type": "image/png"}]

    common = {"model": "m", "api_key": created["api_key"], "streaming": stream}
    if how == "messages":
        model = ChatAnthropic(base_url=created["anthropic_base_url"], **common)
    else:
        model = ChatOpenAI(base_url=created["base_url"], use_responses_api=how == "responses", **common)
    agent = create_agent(model, [weather, radar], system_prompt="Use the tools.")
    result = await agent.ainvoke({"messages": [{"role": "user", "content": "Where is it dry?"}]})
    assert result["messages"][-1].text == SCRIPT[-1]
    assert len((await check())["media"]) == 1


async def test_anthropics_tool_runner(rollout, stream):
    created, weather, check = rollout

    def radar(city: str) -> str:
        """A rain map."""
        return "No map."

    runner = anthropic.Anthropic(
        base_url=created["anthropic_base_url"], api_key=created["api_key"]
    ).beta.messages.tool_runner(
        model="m",
        max_tokens=1000,
        system="Use the tools.",
        tools=[anthropic.beta_tool(weather), anthropic.beta_tool(radar)],
        messages=[{"role": "user", "content": "Where is it dry?"}],
        stream=stream,
    )
    assert (await asyncio.to_thread(runner.until_done)).content[0].text == SCRIPT[-1]
    await check()
