"""Qwen3's template drops reasoning at the next user message. A rollout keeps it unless told to follow the template."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.paths import TEMPLATES
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact
from tests.support.service import QWEN, load_renderer

TEMPLATE = TEMPLATES / "qwen3.jinja"


def thought(number, reply):
    return f"<think>\nthought {number}\n</think>\n\n{reply}"


@pytest.fixture
async def play(start, engine):
    """A plain turn, a reasoned tool call, its result, and two more questions."""
    api = await start(chat_template=TEMPLATE)

    async def play(**options):
        rollout = await api.create(tools=[WEATHER], **options)
        engine.script("Hello.", thought(1, WEATHER_CALL), thought(2, "Rain."), thought(3, "No."), "Yes.")
        turns = [await api.turn(rollout, None, "Hi")]
        turns.append(await api.turn(rollout, turns[-1], "Weather?"))
        result = {"role": "tool", "content": "wet", "tool_call_id": turns[-1]["message"]["tool_calls"][0]["id"]}
        for tail in ([result], "Sure?", "Really?"):
            turns.append(await api.turn(rollout, turns[-1], tail))
        return turns, await api.samples(rollout, messages="true")

    return play


async def test_by_default_one_rollout_is_one_sample(play, engine):
    turns, (sample,) = await play()
    assert turns[1]["message"]["reasoning_content"] == "thought 1"
    assert load_renderer(QWEN).decode(sample["token_ids"]).count("thought") == 3
    assert_exact(sample, engine.completed[-1], engine)


async def test_following_the_template_starts_branches_and_trains_nothing_twice(play, engine):
    turns, samples = await play(earlier_reasoning="template")
    assert [turn["fork"] and turn["fork"]["reason"] for turn in turns] == [None] * 3 + ["reasoning_dropped"] * 2
    assert turns[3]["fork"] | {"parent": turns[3]["parent"]} == {
        "reason": "reasoning_dropped",
        "message": 3,
        "turn": turns[1]["id"],
        "parent": turns[0]["id"],
    }
    assert len(samples) == 3
    assert_exact(samples[-1], engine.completed[-1], engine)
    trained = [token for sample in samples for token in np.array(sample["token_ids"])[sample["mask"]]]
    assert trained == [token for exchange in engine.completed for token in exchange.completion]

    full = AutoTokenizer.from_pretrained(QWEN).apply_chat_template(
        samples[-1]["messages"][:-1], tools=[WEATHER], chat_template=TEMPLATE.read_text(), add_generation_prompt=True
    )
    assert engine.completed[-1].prompt == full["input_ids"]
