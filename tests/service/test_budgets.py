"""What one rollout may store, and what turns may hold of the engine's requests and answers."""

import asyncio
import shutil
import tracemalloc

import numpy as np
import pytest

from tests.support.fake_engine import Abort, Hold, Routing
from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import eventually, routing_of, service

WIDE = Routing(48, 8, 128)
FILLER = "x" * 400_000


def chat(api, rollout, messages, **fields):
    return api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": messages} | fields)


UNPRINTED = {
    "name": lambda text: {"messages": [user("Hi") | {"name": text}]},
    "template argument": lambda text: {"messages": [user("Hi")], "chat_template_kwargs": {"unused": text}},
    "dropped reasoning": lambda text: {
        "messages": [user("Hi"), {"role": "assistant", "content": "Hello", "reasoning_content": text}, user("So?")]
    },
    "bytes after a PNG": lambda text: {"messages": [user(image_part(noise_image(1) + text.encode()))]},
}


@pytest.mark.parametrize("kind", UNPRINTED)
async def test_a_rollout_stores_no_more_than_its_budget_and_loses_nothing(start, tmp_path, kind):
    api = await start(max_rollout_bytes=1_000_000)
    rollout, neighbour = await api.create(), await api.create()
    for step in range(2):
        await chat(api, rollout, **UNPRINTED[kind](f"{step}{FILLER}"))
    with refused(409, "budget_exceeded", match="max_rollout_bytes"):
        await chat(api, rollout, **UNPRINTED[kind](f"2{FILLER}"))
    assert len(await api.samples(rollout)) == 2
    assert (
        sum(path.stat().st_size for kind in ("rollouts", "media") for path in (tmp_path / "data" / kind).iterdir())
        < 10**6
    )
    await chat(api, neighbour, **UNPRINTED[kind](FILLER))


async def test_a_rollout_stores_no_more_messages_than_its_budget(start, engine):
    api = await start(max_rollout_messages=10)
    rollout, parent = await api.create(), None
    for _ in range(4):
        parent = await api.turn(rollout, parent, "Hi")
    with refused(409, "budget_exceeded", match="max_rollout_messages"):
        await api.turn(rollout, parent, "Hi")
    assert len((await api.samples(rollout))[0]["turns"]) == 4


async def test_no_write_takes_the_disk_below_min_free_bytes(start, monkeypatch):
    api = await start(min_free_bytes=10**6)
    rollout = await api.create()
    monkeypatch.setattr("turnbridge.store.files.Files.free_bytes", lambda _: 10**6 + len(FILLER) // 2)
    with refused(507, "storage_full", match="min_free_bytes"):
        await chat(api, rollout, **UNPRINTED["name"](FILLER))
    await api.turn(rollout, None, "Hi")
    assert (await api.tree(rollout))["num_turns"] == 1


async def undelivered_turn(api, engine, rollout, headers):
    engine.hold()
    asking = asyncio.create_task(api.turn(rollout, None, "Hi", headers=headers))
    await engine.until_held()
    asking.cancel()
    await eventually(
        lambda: api.bridge.turns.tasks() and api.bridge.metrics.requests.collect()[0].samples[0].value == 0
    )
    engine.release()
    await eventually(lambda: not api.bridge.turns.tasks())
    (turn,) = (await api.tree(rollout))["turns"]
    assert not turn["delivered"]
    return turn


async def test_an_undelivered_turn_does_not_use_up_max_turns(api, engine):
    rollout, headers = await api.create(max_turns=1), {"Idempotency-Key": "lost"}
    lost = await undelivered_turn(api, engine, rollout, headers)
    with refused(409, "budget_exceeded"):  # going on from it would deliver it too
        await api.turn(rollout, lost, "And?")
    await api.turn(rollout, None, "Hi")
    with refused(409, "budget_exceeded"):
        await api.turn(rollout, None, "Hi", headers=headers)
    assert len(await api.samples(rollout)) == 1


@pytest.mark.parametrize("turn", ["turn", "streamed_turn"])
async def test_turns_larger_than_the_engine_budget_all_end_exact(start, engine, tmp_path, turn):
    engine.options.routing, engine.options.reply_tokens, engine.options.tokens_per_chunk = WIDE, 600, 50
    api = await start(max_engine_bytes=200_000)
    rollouts = [await api.create() for _ in range(12)]
    engine.fail(*[Abort(after=300)] * 6)

    async def play(number, rollout):
        messages = [user(image_part(noise_image(number, (200, 200))), "the " * 3000 * (number % 2))]
        first = await getattr(api, turn)(rollout, None, messages)
        assert np.array_equal(routing_of(first), WIDE.rows(0, first["token_ids"][:-1]))

    await asyncio.gather(*map(play, range(12), rollouts))
    await eventually(lambda: not api.bridge.turns.tasks())
    assert await api.metric("engine_bytes_in_flight") == 0
    assert not any((tmp_path / "data/pending").iterdir())


async def test_a_turn_holds_nothing_while_the_engine_samples_or_is_paused(start, engine, tmp_path):
    engine.options.routing, engine.options.reply_tokens = WIDE, 600
    api = await start()
    rollout = await api.create()
    engine.fail(Hold(after=300))
    asking = asyncio.create_task(api.turn(rollout, None, [user(image_part(noise_image(1, (400, 400))))]))
    await engine.until_held()
    assert await api.metric("engine_bytes_in_flight") == 0
    await engine.pause()
    await eventually(lambda: any((tmp_path / "data/pending").iterdir()))
    await eventually(lambda: api.bridge.engines.budget.num_held == 0)

    shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    engine.release()
    engine.resume()
    assert_exact(await asking, engine.completed[-1], engine)
    assert not any((tmp_path / "data/pending").iterdir())
    async with service(engine.url, tmp_path / "crashed") as restarted:
        assert not any((tmp_path / "crashed/pending").iterdir())
        assert (await restarted.tree(rollout))["num_turns"] == 0


async def test_an_open_connection_keeps_nothing_of_its_last_reply(api, engine):
    engine.options.routing, engine.options.reply_tokens, engine.options.record = WIDE, 1000, False
    rollouts = [await api.create() for _ in range(8)]
    tracemalloc.start()
    try:
        await asyncio.gather(*(api.turn(rollout, None, "Hi") for rollout in rollouts))
        await eventually(lambda: not api.bridge.turns.tasks())
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/turnbridge/api/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 1000 * 48 * 8
