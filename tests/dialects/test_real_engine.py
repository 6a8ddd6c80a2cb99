"""Harnesses on real vLLM. The model's weights are random, so `tool_choice` is what makes it call tools."""

import json
from typing import Literal

import agents
import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.media import data_url, image, noise_image
from tests.support.service import routing_of, service

NUM_TURNS = 6
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
RADAR = {"type": "function", "function": {"name": "radar", "description": "A rain map.", "parameters": CITY}}


@pytest.fixture
async def tapped(vl_engine, aiohttp_server, tmp_path):
    """The service, and the prompt and completion of each reply as vLLM itself wrote them."""
    seen = []

    async def tap(request):
        url, headers = vl_engine.url + request.path_qs, {"content-type": "application/json"}
        async with http.request(request.method, url, data=await request.read(), headers=headers) as reply:
            text = await reply.text()
        if reply.ok and request.path.endswith("/generate"):
            chunks = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if "{" in line]
            sampled = [token for chunk in chunks for choice in chunk["choices"] for token in choice["token_ids"]]
            seen.append((chunks[0]["prompt_token_ids"] or []) + sampled)
        return web.Response(text=text, status=reply.status, content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", tap)
    url = str((await aiohttp_server(app)).make_url("")).rstrip("/")
    async with aiohttp.ClientSession() as http, service(url, tmp_path, vl_engine.model) as api:
        yield api, seen


async def the_one_sample(api, rollout, seen):
    (sample,) = await api.samples(rollout)
    assert sample["token_ids"] == seen[-1]
    assert len(routing_of(sample)) == len(seen[-1]) - 1
    return sample


@pytest.mark.parametrize(
    ("model", "stream"), [(agents.OpenAIChatCompletionsModel, False), (agents.OpenAIResponsesModel, True)]
)
async def test_the_openai_agents_sdk(tapped, model, stream):
    (api, seen), cities = tapped, []
    created = await api.call(
        "POST", "/rollouts", {"sampling": {"seed": 0, "max_tokens": 200}, "train_constrained": True}
    )

    @agents.function_tool
    def radar(city: Literal["Oslo", "Bern"]):
        """A rain map."""
        cities.append(city)
        return agents.ToolOutputImage(image_url=data_url(noise_image(len(cities)), "image/png")) if stream else "Dry."

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=created["base_url"], api_key=created["api_key"]) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Use the tools.",
            model=model("m", client),
            tools=[radar],
            model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
            reset_tool_choice=False,
            tool_use_behavior=lambda *_: agents.ToolsToFinalOutputResult(len(cities) == NUM_TURNS, "Done."),
        )
        if stream:
            assert [event async for event in agents.Runner.run_streamed(agent, "Is it dry?").stream_events()]
        else:
            await agents.Runner.run(agent, "Is it dry?")
    sample = await the_one_sample(api, created["id"], seen)
    assert (len(sample["turns"]), len(sample["media"])) == (NUM_TURNS, NUM_TURNS - 1 if stream else 0)
    assert sample["mask"] == sample["sampled"]


async def test_the_sdks_with_every_kind_of_steering(tapped, kind, stream):
    api, seen = tapped
    harness = await kind.open(api, {"sampling": {"seed": 0, "max_tokens": 200}}, tools=[RADAR], stream=stream)
    short = {kind.max_tokens_field: 12}  # random tokens, which no tokenizer would give back from their text
    harness.say("Look: ", image())
    for fields in (harness.one_call("required"), short, kind.choice("none") | short, harness.one_call("auto") | short):
        reply = await harness.ask(**fields)
        assert len(reply.calls) == (fields == harness.one_call("required"))
        for call_id, _, _ in reply.calls:
            harness.result(call_id, noise_image(0))
        harness.say("Go on.")
    reply = await harness.ask(**kind.schema(CITY) | harness.one_call("auto"))
    assert (reply.calls[0][2] if reply.calls else json.loads(reply.text))["city"] in ("Oslo", "Bern")
    assert len((await the_one_sample(api, harness.rollout, seen))["turns"]) == 5
