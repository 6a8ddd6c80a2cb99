"""A computer-use agent's old screenshots are dropped in batches, and its text is kept."""

import hashlib

import pytest

from tests.dialects.harnesses import Responses
from tests.support.media import image_part, noise_image, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, load_renderer

WINDOW = {"media_window": {"keep": 3, "max": 10}}
HELD = [range(10), *(range(start, start + 10) for start in range(8, 41, 8))]


def screen(step):
    return noise_image(step, (8, 8))


def check(samples, engine, held):
    hashes = [[hashlib.sha256(screen(step)).hexdigest() for step in steps] for steps in held]
    assert [[item["hash"] for item in sample["media"]] for sample in samples] == hashes
    assert sum(sum(sample["mask"]) for sample in samples) == sum(len(each.completion) for each in engine.completed)
    assert not any(sample["abandoned"] for sample in samples)
    assert_exact(samples[-1], engine.completed[-1], engine)


async def test_fifty_native_screenshots_give_six_samples(api, engine):
    rollout, turn, forks = await api.create(**WINDOW), None, []
    for step in range(50):
        turn = await api.turn(rollout, turn, [user(f"Step {step}.", image_part(screen(step)))])
        forks += [(step, turn["fork"]["reason"], turn["parent"])] if turn["fork"] else []
    samples = await api.samples(rollout)
    check(samples, engine, HELD)
    assert forks == [(step, "media_window", None) for step in range(10, 50, 8)]
    text = load_renderer(QWEN).decode(samples[-1]["token_ids"])
    assert all(f"Step {step}." in text for step in range(50))
    assert (await api.call("GET", f"/rollouts/{rollout}/turns/{samples[1]['turns'][0]}/view"))["difference"]["sent"]


@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 1}], ids=["warm", "cold"])
async def test_a_harness_sends_its_whole_history(start, engine, kind, settings):
    harness = (await kind.open(await start(**settings), WINDOW, system="Look.", tools=[WEATHER])).say(screen(0))
    engine.respond = lambda _: WEATHER_CALL
    for step in range(1, 27):
        harness.result((await harness.ask()).calls[0][0], screen(step))
    check(await harness.samples(), engine, HELD[:3])


async def test_a_first_request_above_the_window_is_cut_too(api, engine):
    rollout = await api.create(media_window={"keep": 2, "max": 2})
    await api.turn(rollout, None, [user(image_part(screen(0))), user("And", *(image_part(screen(n)) for n in (1, 2)))])
    check(await api.samples(rollout), engine, [(1, 2)])


@pytest.mark.parametrize(
    "window", [{"keep": 4, "max": 3}, {"keep": 0, "max": 3}, {"keep": 3}, {"keep": 1, "max": 2, "x": 1}]
)
async def test_a_bad_window_is_refused(api, window):
    with refused(400, "invalid_request", match="media_window"):
        await api.create(media_window=window)
    assert (await api.call("GET", "/rollouts"))["rollouts"] == []


async def test_a_reply_that_came_back_joined_to_the_message_before_it_is_no_new_fork(api, engine):
    harness = (await Responses.open(api, {"media_window": {"keep": 1, "max": 3}})).say("Hi")
    harness.history.append({"role": "assistant", "content": "Sure."})
    await harness.ask()
    for step in range(9):
        await harness.say(screen(step)).ask()
    check(await harness.samples(), engine, [range(3), range(3, 6), range(6, 9)])
