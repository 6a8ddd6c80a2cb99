"""What a dialect must get right for templates that read more of a history than the test model's does."""

import json
from contextlib import asynccontextmanager

import pytest

from tests.render.conformance import model, public
from tests.support.fake_engine import FakeEngine
from tests.support.served import WEATHER
from tests.support.service import service

GEMMA = "gemma4_v10"
CLOCK = {"type": "function", "function": WEATHER["function"] | {"name": "clock"}}
CALLS = "<|tool_call>call:weather{}<tool_call|><|tool_call>call:clock{}<tool_call|>"


@asynccontextmanager
async def gemma(kind, folder, options=None):
    async with FakeEngine(model(GEMMA)) as engine, service(engine.url, folder, model(GEMMA)) as api:
        yield engine, (await kind.open(api, options, tools=[WEATHER, CLOCK])).say("Hi")


@pytest.mark.parametrize("how", ["rewritten", "twin"])
async def test_results_answer_the_stored_calls_whatever_ids_the_harness_has(kind, tmp_path, how):
    async with gemma(kind, tmp_path) as (engine, harness):
        engine.respond = lambda _: CALLS
        for _ in range(3):
            if how == "twin":  # a newer twin's calls have other ids
                before = list(harness.history)
                weather, clock = (call[0] for call in (await harness.ask()).calls)
                await harness.post(**{kind.history_field: before})
            else:
                weather, clock = (call[0] for call in (await harness.ask()).calls)
            harness.result(clock, "Noon.")
            harness.result(weather, "Dry.")
            if how == "rewritten":
                harness.history = json.loads(json.dumps(harness.history).replace('": "call_', '": "own_'))
        await harness.ask()
        *_, sample = await harness.api.samples(harness.rollout, messages="true")

    text = public(GEMMA).decode(sample["token_ids"])
    assert text.count('response:clock{value:<|"|>Noon.') == text.count('response:weather{value:<|"|>Dry.') == 3
    made = [call["id"] for message in sample["messages"] for call in message.get("tool_calls", ())]
    assert [message["tool_call_id"] for message in sample["messages"] if message["role"] == "tool"] == made[:6]


async def test_a_schema_waits_for_reasoning_that_only_a_later_prompt_opens(kind, tmp_path):
    async with gemma(kind, tmp_path, {"template_kwargs": {"enable_thinking": True}}) as (engine, harness):
        engine.script(CALLS)
        for call_id, _, _ in (await harness.ask(**kind.schema({"type": "object"}))).calls:
            harness.result(call_id, "Done.")
        await harness.ask(**kind.schema({"type": "object"}))
    assert public(GEMMA).decode(engine.completed[1].prompt).endswith("<|channel>thought\n")
    tags = [each.request["sampling_params"]["structured_outputs"]["structural_tag"] for each in engine.completed]
    assert [json.loads(tag)["format"]["elements"][0]["type"] for tag in tags] == ["optional", "any_tokens"]
