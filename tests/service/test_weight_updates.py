"""A reply that a weight update cuts reaches its caller whole."""

import asyncio

import pytest

from tests.support.fake_engine import Abort, Hold, sampling_mask
from tests.support.media import image, image_part, user
from tests.support.served import assert_exact, refused
from tests.support.service import Refused, eventually

WORDS = "one two three four five six seven"
both_ways = pytest.mark.parametrize("how", ["turn", "streamed_turn"])


@both_ways
@pytest.mark.parametrize("mode", ["abort", "keep"])
async def test_a_reply_goes_on_under_new_weights(start, engine, how, mode):
    engine.options.sampling_masks = True
    api = await start()
    rollout = await api.create(sampling={"top_k": 5})
    first = await api.turn(rollout, None, [user(image_part(image()))])
    engine.script(WORDS)
    engine.fail(Hold(after=3))
    running = asyncio.create_task(getattr(api, how)(rollout, first, [user(image_part(image("blue")))]))
    await engine.until_held(1)
    await engine.pause(mode)
    engine.set_weight_version("1")
    engine.release()
    engine.resume()
    turn = await running

    (sample,) = await api.samples(rollout)
    assert_exact(sample, engine.completed[-1], engine)
    at = turn["usage"]["prompt_tokens"]
    assert (turn["message"]["content"], sum(turn["sampled"])) == (WORDS, 8)
    assert [tuple(span.values()) for span in turn["weight_versions"]] == [
        ("default", at, at + 3),
        ("1", at + 3, at + 8),
    ]
    kept = [sampling_mask(at + index, token) for index, token in enumerate(turn["token_ids"][-8:])]
    assert turn["sampling_mask"]["ids"] == [token for ids in kept for token in ids]


@both_ways
async def test_token_limits_carry_over_many_aborts(api, engine, how):
    engine.script(WORDS)
    engine.fail(Abort(2), Abort(0), Abort(1))
    turn = await getattr(api, how)(await api.create(), None, "Count", max_tokens=6, min_tokens=3)
    limits = [(each.params["max_tokens"], each.params["min_tokens"]) for each in engine.exchanges]
    assert limits == [(6, 3), (4, 1), (4, 1), (3, 0)]
    assert (turn["finish_reason"], turn["message"]["content"]) == ("length", "one two three four five six")
    assert len(turn["weight_versions"]) == 1
    assert_exact(turn, engine.completed[-1], engine)


@both_ways
@pytest.mark.parametrize("stop", ["o three f", "wo thr", "two three x", "🦓 f", "two"])
async def test_an_abort_anywhere_gives_the_reply_of_an_unbroken_run(api, engine, how, stop):
    text = "one two three four 🦓 five"
    engine.script(text)
    whole = await api.turn(await api.create(), None, "Count", stop=[stop])
    for after in range(1, whole["usage"]["completion_tokens"]):
        engine.script(text)
        engine.fail(Abort(after))
        turn = await getattr(api, how)(await api.create(), None, "Count", stop=[stop])
        assert turn | {"id": whole["id"], "usage": whole["usage"]} == whole


@pytest.mark.parametrize("sampling", [{"frequency_penalty": 0.5}, {"structured_outputs": {"regex": ".*"}}])
async def test_a_reply_that_cannot_be_resumed_is_sampled_again_or_fails_retryably(api, engine, sampling):
    rollout = await api.create(sampling=sampling)
    engine.fail(Abort(2))
    turn = await api.turn(rollout, None, "Hi")
    assert engine.exchanges[0].prompt == engine.exchanges[1].prompt
    assert turn["restarts"] == (await api.tree(rollout))["turns"][0]["restarts"] == 1
    assert_exact(turn, engine.completed[-1], engine)

    engine.fail(Abort(2))
    with pytest.raises(Refused, match="engine_unavailable"):
        await api.streamed_turn(rollout, turn, "More")
    assert (await api.tree(rollout))["num_turns"] == 1


@both_ways
async def test_turns_wait_while_the_engine_is_paused_without_hammering_it(api, engine, how):
    await engine.pause("wait")
    running = asyncio.gather(*[getattr(api, how)(await api.create(), None, "Hi") for _ in range(20)])

    async def all_held():
        return await api.metric("turns_held") == 20

    await eventually(all_held)
    await asyncio.sleep(0.5)
    assert len(engine.exchanges) == 20
    assert await api.is_ready()
    engine.resume()
    assert {turn["finish_reason"] for turn in await running} == {"stop"}


@pytest.mark.parametrize(("mode", "setting"), [("abort", "pause_timeout"), ("keep", "turn_timeout")])
async def test_a_deadline_ends_the_wait(start, engine, mode, setting):
    api = await start(**{setting: 0.3})
    rollout = await api.create()
    await engine.pause(mode)
    with refused(503, "engine_unavailable", match=setting) as caught:
        await api.turn(rollout, None, "Hi")
    assert caught.value.headers["Retry-After"]
    assert await api.samples(rollout) == []
