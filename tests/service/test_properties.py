"""Random conversations and branches, with odd token splits, cut replies, aborts and restarts."""

import random

import numpy as np
import pytest

from tests.support.fake_engine import Abort, Drop
from tests.support.media import image_part, noise_image, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact
from tests.support.service import QWEN, load_renderer, routing_of, service

PIECES = [
    "Hello",
    " wörld",
    "\n",
    "  ",
    "中文",
    "🦓",
    "<|im_end|>",
    "<|image_pad|>",
    "<think>",
    "</tool_call>",
    "{{x}}",
]


def some_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(5)))


def some_tail(rng, parent):
    def content():
        parts = [image_part(noise_image(rng.randrange(4))) if rng.random() < 0.3 else some_text(rng) for _ in "ab"]
        return user(*parts)["content"] if rng.random() < 0.7 else some_text(rng)

    calls = parent["message"].get("tool_calls", []) if parent else []
    results = [{"role": "tool", "tool_call_id": call["id"], "content": content()} for call in calls]
    shot = [{"role": "user", "content": content()}, {"role": "assistant", "content": some_text(rng)}]
    return results or [*shot * (rng.random() < 0.2), {"role": "user", "content": content()}]


def some_reply(rng):
    """Split at random places, so that encoding its text again would give other ids."""
    renderer = load_renderer(QWEN)
    text = "".join(rng.choices([*PIECES[:6], "<think>", "</think>"], k=rng.randrange(1, 8)))
    cuts = sorted(rng.choices(range(len(text) + 1), k=3))
    ids = [token for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True) for token in renderer.encode(text[a:b])]
    return ids + [rng.randrange(256), 151900][: rng.randrange(3)] + renderer.encode(WEATHER_CALL) * (rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(12))
async def test_joined_turns_are_what_the_engine_saw_and_each_sampled_token_trains_once(engine, tmp_path, seed):
    rng, turns, seen, rollout = random.Random(seed), {}, {}, None
    engine.respond = lambda _: some_reply(rng)
    for _ in range(2):
        async with service(engine.url, tmp_path, cache_bytes=rng.choice([1, 2**20])) as api:
            rollout = rollout or await api.create(tools=[WEATHER])
            for _ in range(10):
                parent = rng.choice([None, *turns.values(), *list(turns.values())[-1:] * 8])
                engine.fail(*rng.choice([[], [], [Drop()], [Abort(rng.randrange(4))]]))
                take = rng.choice([api.turn, api.streamed_turn])
                turn = await take(rollout, parent, some_tail(rng, parent), max_tokens=rng.choice([1, 3, 99, 99]))
                turns[turn["id"]], seen[turn["id"]] = turn, engine.completed[-1]
            samples = await api.samples(rollout)

    trained = dict.fromkeys(turns, 0)
    for sample in samples:
        assert_exact(sample, seen[sample["turns"][-1]], engine)
        branch = [turns[turn_id] for turn_id in sample["turns"]]
        for field in ("token_ids", "sampled", "is_content", "logprobs"):
            assert sample[field] == [value for turn in branch for value in turn[field]]
        logical = [token for turn in branch for token in turn["renderer_token_ids"] or turn["token_ids"]]
        last = seen[sample["turns"][-1]]
        assert logical == (sample["renderer_token_ids"] or sample["token_ids"])
        assert logical == last.request["token_ids"] + last.completion
        assert np.array_equal(routing_of(sample), np.concatenate([routing_of(turn) for turn in branch]))
        for turn in branch:
            trained[turn["id"]] += np.array(sample["mask"][turn["start"] : turn["start"] + len(turn["sampled"])], int)
    assert {key: counts.tolist() for key, counts in trained.items()} == {key: t["sampled"] for key, t in turns.items()}
