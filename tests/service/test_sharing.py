"""Siblings and forks fetch and store once what they have in common, and every sample stays exact."""

import asyncio
import json
import random

import numpy as np
import pytest

from tests.support.fake_engine import Abort, Hold, Pass, Routing, Status
from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import eventually, routing_of, service

WIDE = Routing(48, 8, 128)
ROW = 48 * 8


@pytest.fixture(autouse=True)
def wide_routing(engine):
    engine.options.routing, engine.options.media_tokens = WIDE, 300


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(["the", "and", "of", "to", "in", "is"], k=count))


async def chat(api, rollout, messages, headers=None, **fields):
    body = {"messages": messages} | fields
    return await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body, headers=headers)


async def stored_bytes(api, rollout):
    return (await api.tree(rollout))["bytes"]


async def assert_all_exact(api, engine, rollout, count):
    samples = await api.samples(rollout, messages="true")
    assert len(samples) == count
    by_ids = {tuple(exchange.token_ids): exchange for exchange in engine.completed}
    for sample in samples:
        assert_exact(sample, by_ids[tuple(sample["token_ids"])], engine)
    return samples


# Siblings


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_siblings_send_and_store_their_prompt_once(api, engine, tmp_path, stream):
    rollout, picture = await api.create(), noise_image(1, (400, 400))
    body = {"messages": [user(image_part(picture), words(2000))], "n": 16, "include_turn": True, "stream": stream}
    async with api.http.post(f"/rollouts/{rollout}/v1/chat/completions", json=body) as response:
        text = await response.text()
    replies = [json.loads(line[6:]) for line in text.split("\n\n")[:-2]] if stream else [json.loads(text)]
    turns = [choice["turn"] for reply in replies for choice in reply["choices"] if "turn" in choice]

    samples = {sample["turns"][0]: sample for sample in await assert_all_exact(api, engine, rollout, 16)}
    assert len(turns) == 16
    for turn in turns:
        assert all(turn[key] == samples[turn["id"]][key] for key in ("token_ids", "logprobs", "routed_experts"))
    one_prompt = len(picture) + ROW * len(turns[0]["token_ids"])
    assert await stored_bytes(api, rollout) < 1.1 * one_prompt
    assert sum(exchange.num_bytes > len(picture) for exchange in engine.exchanges) == 1
    await eventually(lambda: not any((tmp_path / "data/pending").iterdir()))


async def test_siblings_store_what_the_template_never_prints_once(api):
    rollout, long = await api.create(), "x" * 200_000
    await chat(api, rollout, [user("Hi") | {"name": long}], n=16, chat_template_kwargs={"unused": long})
    assert await stored_bytes(api, rollout) < 3 * len(long)
    assert {sample["messages"][0]["name"] for sample in await api.samples(rollout, messages="true")} == {long}


async def test_siblings_render_once_and_fail_together(api, monkeypatch):
    renderer, calls = api.bridge.renderer, []
    render = renderer.render
    monkeypatch.setattr(renderer, "render", lambda *args, **kwargs: calls.append(1) or render(*args, **kwargs))
    rollout = await api.create()
    await chat(api, rollout, [user("Hi")], n=8)
    with refused(400, "context_length_exceeded"):
        await chat(api, rollout, [user(words(40_000))], {"Idempotency-Key": "k"}, n=8)
    assert len(calls) == 2


async def test_siblings_get_the_seeds_that_single_turns_get(api, engine):
    together, apart = [await api.create(sampling={"seed": 7}) for _ in range(2)]
    await chat(api, together, [user(words(500))], n=4)
    for _ in range(4):
        await chat(api, apart, [user(words(500))])
    seeds = [exchange.params["seed"] for exchange in engine.exchanges if "seed" in exchange.params]
    assert len(seeds) == 8 and len(set(seeds[:4])) == 4 and set(seeds[:4]) == set(seeds[4:])


async def test_siblings_that_are_cut_or_of_one_token_stay_exact(api, engine):
    rollout = await api.create()
    engine.fail(Abort(after=0), Abort(after=3), Status(500), Abort(after=1))
    await chat(api, rollout, [user(image_part(noise_image(2)), words(500))], n=4)
    await chat(api, rollout, [user(words(700))], n=3, max_tokens=1)
    for sample in (samples := await api.samples(rollout)):
        assert np.array_equal(routing_of(sample), WIDE.rows(0, sample["token_ids"][:-1]))
    assert len(samples) == 7


async def test_each_sibling_counts_in_admission(start, engine):
    api = await start(max_requests=10)
    rollout = await api.create()
    engine.hold()
    first = asyncio.create_task(chat(api, rollout, [user("Hi")], n=8))
    await engine.until_held(8)
    with refused(429, "overloaded"):
        await chat(api, rollout, [user("Hi")], n=3)
    engine.release()
    assert len((await first)["choices"]) == 8


async def test_a_request_that_fails_leaves_no_spooled_routing(api, engine, tmp_path):
    rollout = await api.create()
    engine.fail(Pass(), Hold())
    asking = asyncio.create_task(chat(api, rollout, [user(words(2000))], n=4))
    await engine.until_held(4)
    assert any((tmp_path / "data/pending").iterdir())
    asking.cancel()
    await eventually(lambda: not any((tmp_path / "data/pending").iterdir()))


# Forks


async def keep_last_three(api, rollout, num_steps):
    messages, sizes = [{"role": "system", "content": words(300)}], []
    for step in range(num_steps):
        messages.append(user(words(100, step), image_part(noise_image(step, (8, 8)))))
        if step >= 3:
            messages[-7] = user(words(100, step - 3))
        messages.append((await chat(api, rollout, messages))["choices"][0]["message"])
        sizes.append(await stored_bytes(api, rollout))
    return messages, sizes


async def test_keeping_the_last_screenshots_stores_the_same_at_every_step(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        rollout = await api.create()
        messages, sizes = await keep_last_three(api, rollout, 24)
        steps = np.diff(sizes)[5:]
        assert steps.max() < 1.05 * steps.min() < 1500 * ROW
        before = await assert_all_exact(api, engine, rollout, 22)
    async with service(engine.url, tmp_path) as api:
        assert await api.samples(rollout, messages="true") == before
        await chat(api, rollout, [*messages, user("And now?")])
        assert (await api.tree(rollout))["turns"][-1]["parent"] == before[-1]["turns"][-1]


async def test_a_native_fork_is_answered_with_all_its_routing(api, engine):
    rollout, headers = await api.create(), {"Idempotency-Key": "fork"}
    await api.turn(rollout, None, words(4000))
    turn = await api.streamed_turn(rollout, None, words(4000) + " again", headers=headers)
    assert engine.exchanges[-1].params["routed_experts_prompt_start"] > 3990
    assert_exact(turn, engine.completed[-1], engine)
    assert await api.turn(rollout, None, words(4000) + " again", headers=headers) == turn


async def test_routing_is_not_shared_across_weight_versions(api, engine):
    rollout = await api.create()
    await api.turn(rollout, None, words(1000))
    engine.set_weight_version("1")
    await api.set_policy("1")
    for _ in range(2):
        await api.turn(rollout, None, words(1000))
    assert [exchange.params["routed_experts_prompt_start"] > 0 for exchange in engine.exchanges] == [False, False, True]


@pytest.mark.parametrize("media_tokens", [5, 299, 400])
@pytest.mark.parametrize("turn", ["turn", "streamed_turn"])
async def test_a_picture_that_now_expands_differently_gets_its_own_routing(api, engine, media_tokens, turn):
    rollout, messages = await api.create(), [user(image_part(noise_image(1)), words(50))]
    await api.turn(rollout, None, messages)
    engine.options.media_tokens = media_tokens
    assert_exact(await getattr(api, turn)(rollout, None, messages), engine.completed[-1], engine)


async def test_another_picture_in_the_same_place_shares_only_what_is_before_it(api, engine):
    rollout = await api.create()
    for seed in (1, 2):
        turn = await api.turn(rollout, None, [user(words(500), image_part(noise_image(seed)), words(500))])
    assert 490 < engine.exchanges[-1].params["routed_experts_prompt_start"] < turn["media"][0]["offset"]


@pytest.mark.parametrize("dtypes", [("uint8", "uint16"), ("uint16", "uint8")])
async def test_shared_routing_takes_the_wider_dtype(api, engine, dtypes):
    rollout = await api.create()
    for dtype in dtypes:
        engine.options.routing = Routing(48, 8, 128, dtype)
        turn = await api.turn(rollout, None, words(1000))
    assert turn["routed_experts"]["dtype"] == "uint16"
    await assert_all_exact(api, engine, rollout, 2)


async def test_tools_that_only_python_finds_equal_are_not_shared(api):
    rollout = await api.create()
    schemas = [{"default": 1, "title": "a"}, {"default": True, "title": "a"}, {"title": "a", "default": True}]
    for schema in schemas:
        tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"} | schema}}]
        await chat(api, rollout, [user("Hi")], tools=tools)
    stored = [sample["tools"][0]["function"]["parameters"] for sample in await api.samples(rollout, messages="true")]
    assert json.dumps(stored) == json.dumps([{"type": "object"} | schema for schema in schemas])


async def test_damage_reaches_the_turns_that_share_the_bytes_and_no_later_turn(api, engine, tmp_path):
    rollout = await api.create()
    first, second = [await api.turn(rollout, None, words(1000) + end) for end in (" a", " b")]
    await api.turn(rollout, None, "Something else")
    with (tmp_path / "data/rollouts" / rollout).open("r+b") as file:
        file.seek(100_000)
        file.write(b"\xff" * 8)
    await api.turn(rollout, None, words(1000) + " c")
    export = await api.call("GET", f"/rollouts/{rollout}/samples")
    assert export["damaged_turns"] == sorted([first["id"], second["id"]])
    await assert_all_exact(api, engine, rollout, 2)


@pytest.mark.parametrize("seed", range(4))
async def test_random_edits_of_a_history_come_back_whole(engine, tmp_path, seed):
    source, sent = random.Random(seed), {}
    engine.options.routing = Routing(3, 2, 8)

    def message():
        pictures = [image_part(noise_image(source.randrange(3), (8, 8))) for _ in range(source.randrange(3))]
        return user(words(source.choice([5, 300, 400]), source.randrange(2)), *pictures, "Go on.")

    async with service(engine.url, tmp_path, cache_bytes=source.choice([0, 2**28])) as api:
        rollout, histories = await api.create(), [[message()]]
        for _ in range(25):
            history = source.choice(histories)[:]
            for _ in range(source.randrange(3)):
                at = source.randrange(len(history) + 1)
                history[at : at + source.randrange(2)] = [message()]
            histories.append(history)
            for choice in (await chat(api, rollout, history, n=source.choice([1, 1, 3])))["choices"]:
                sent[choice["turn_id"]] = history
    async with service(engine.url, tmp_path) as api:
        for sample in await assert_all_exact(api, engine, rollout, len(sent)):
            assert [each["content"] for each in sample["messages"][:-1]] == [
                each["content"] for each in sent[sample["turns"][-1]]
            ]
