"""Damaged requests and damaged engine replies: never a 500, a hang or a wrong sample."""

import asyncio
import json
import random

import pytest

from tests.support.fake_engine import Mutate, Status
from tests.support.media import image, image_part, user
from tests.support.served import WEATHER
from tests.support.service import Refused, routing_of

ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**31,
    2**70,
    1e308,
    "",
    "x",
    "\0",
    "\ud800",
    "<|im_end|>",
    "data:,",
    [],
    [[]],
    {},
    {"": 0},
]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damage(rng, value):
    """Drops, replaces or cuts short one value somewhere inside."""
    holder, key = rng.choice(list(places(value)))
    if rng.random() < 0.2:
        del holder[key]
    elif isinstance(holder[key], str | list) and rng.random() < 0.3:
        holder[key] = holder[key][: rng.randrange(len(holder[key]) + 1)]
    else:
        holder[key] = json.loads(json.dumps(rng.choice(ODD)))
    return value


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


async def outcome(call):
    try:
        async with asyncio.timeout(60):
            return await call
    except Refused as error:
        assert error.status != 500 and error.code != "internal_error", error
        return None


@pytest.mark.parametrize("seed", range(4))
async def test_requests(api, seed):
    rng, accepted = random.Random(seed), 0
    sampling = {"max_tokens": 3, "stop": ["a"], "logit_bias": {"5": 1}, "seed": 1, "temperature": 0.5, "min_tokens": 1}
    options = {
        "tools": [WEATHER],
        "sampling": sampling,
        "metadata": {"a": [1]},
        "template_kwargs": {"x": 1},
        "group": "g",
    }
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        user("See", image_part(image())),
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "name": "weather", "content": "Rain"},
    ]

    async def post(path, body, is_damaged):
        data = json.dumps(body).encode()
        if is_damaged:
            data = damage_bytes(rng, data) if rng.random() < 0.2 else json.dumps(damage(rng, json.loads(data))).encode()
        return await outcome(api.call("POST", path, data=data, headers={"Idempotency-Key": "k"}))

    for _ in range(120):
        target = rng.choice([0, 1, 1, 2])
        if made := await post("/rollouts", options, target == 0):
            path = f"/rollouts/{made['id']}"
            turn = {"parent": None, "messages": messages, "sampling": sampling}
            accepted += bool(await post(f"{path}/turns", turn, target == 1))
            await post(f"{path}/finish", {"reward": 1, "metadata": {"b": 2}}, target == 2)
            await api.samples(made["id"], messages="true")
            await api.tree(made["id"])
    await api.call("GET", "/rollouts?metadata.a=1")
    assert 20 < accepted < 110


async def test_image_files(api):
    rng, rollout = random.Random(0), await api.create()
    for format in ["png", "jpeg", "webp", "gif", "bmp"] * 60:
        file = image(format=format)
        damaged = damage_bytes(rng, file[:48]) + file[48 : rng.choice([None, 60])]
        await outcome(api.turn(rollout, None, [user(image_part(damaged))], max_tokens=1))
    assert 0 < (await api.tree(rollout))["num_turns"] < 300


@pytest.mark.parametrize("shape", ["stock", "prime-rl"])
async def test_engine_replies(start, engine, shape):
    engine.options.shape, engine.options.sampling_masks, engine.options.reply_tokens = shape, True, 3
    api, rng, refusals = await start(engine_retry_timeout=1, pause_timeout=1), random.Random(shape), 0
    rollout = await api.create(sampling={"top_k": 3})
    root = await api.turn(rollout, None, [user(image_part(image()))])
    for _ in range(300):
        if rng.random() < 0.1:
            engine.fail(
                Status(rng.choice([200, 400, 404, 418]), damage_bytes(rng, b'{"error":{"message":"m","code":1}}'))
            )
        else:
            engine.fail(Mutate(lambda reply: damage(rng, reply)))
        take = rng.choice([api.turn, api.streamed_turn])
        if turn := await outcome(take(rollout, root, [user(image_part(image()))])):
            assert root["token_ids"] + turn["token_ids"] == engine.completed[-1].token_ids
            assert len(routing_of(turn)) == len(turn["logprobs"]) == len(turn["token_ids"])
        refusals += turn is None
        await api.call("DELETE", "/policy")  # damage can name a version, and the engine's own is then stale
    assert 100 < refusals < 290
    assert len(await api.samples(rollout)) == 300 - refusals
