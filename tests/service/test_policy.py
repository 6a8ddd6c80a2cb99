"""No stored token comes from other weights than its version names."""

import asyncio

import pytest

from tests.support.fake_engine import Hold, Mutate
from tests.support.media import image, image_part, user
from tests.support.served import assert_exact, refused
from tests.support.service import Refused, eventually, service
from turnbridge.engine.client import Channel

both_ways = pytest.mark.parametrize("how", ["turn", "streamed_turn"])


def versions(turn):
    return [(span["version"], span["end"] - span["start"]) for span in turn["weight_versions"]]


async def restart(engine):
    await engine.stop()
    await engine.start()


async def held_turn(api, engine, rollout, how="turn"):
    """A turn of 8 tokens that has sampled 3."""
    engine.fail(Hold(3))
    running = asyncio.create_task(getattr(api, how)(rollout, None, "Hi"))
    await engine.until_held()
    return running


async def until_waiting(api):
    async def is_held():
        return await api.metric("turns_held") > 0

    await eventually(is_held)


@pytest.mark.parametrize("mend", ["by vLLM's routes", "by loading", "by naming"])
async def test_a_restarted_engine_gets_no_turns_until_it_is_mended(api, engine, mend, caplog):
    engine.set_weight_version("11")
    rollout = await api.create()
    first = await api.turn(rollout, None, "Hi")
    await restart(engine)
    waiting = asyncio.create_task(api.turn(rollout, first, "More"))
    await api.until_engines("stale")
    await until_waiting(api)
    with refused(503, "stale_weights", match="'11' is expected.*PUT /policy.*DELETE /policy"):
        await api.call("GET", "/readyz")
    assert (await api.metric('engines{state="stale"}'), len(engine.exchanges)) == (1, 1)
    assert "engine has stale weights" in caplog.text

    if mend == "by vLLM's routes":
        engine.set_weight_version("12")
    else:
        await api.set_policy(12, path="/step-12" if mend == "by loading" else None)
    assert versions(await waiting) == [("12", 8)]
    assert await api.is_ready()


async def test_the_guard_outlasts_the_service_until_it_is_forgotten(engine, tmp_path):
    engine.set_weight_version("11")
    async with service(engine.url, tmp_path) as api:
        rollout = await api.create()
    await restart(engine)
    async with service(engine.url, tmp_path, ready=False, pause_timeout=0.2) as api:
        with refused(503, "stale_weights") as caught:
            await api.turn(rollout, None, "Hi")
        assert (caught.value.headers["x-should-retry"], engine.exchanges) == ("true", [])
        await api.call("DELETE", "/policy")
        assert versions(await api.turn(rollout, None, "Hi")) == [("default", 8)]
    async with service(engine.url, tmp_path) as api:
        assert (await api.call("GET", "/policy"))["version"] is None


async def test_a_reply_from_lost_weights_is_not_stored_even_if_the_restart_went_unseen(api, engine):
    await api.set_policy("11")
    rollout = await api.create()
    engine.fail(Mutate(lambda reply: reply["choices"][0]["weight_versions"][0].update(version="default")))
    turn = await api.turn(rollout, None, "Hi")
    assert (versions(turn), turn["restarts"], len(engine.exchanges)) == ([("11", 8)], 1, 2)


async def test_a_new_replica_can_wait_for_its_first_version(start, engine):
    api = await start(wait_for_policy=True, ready=False)
    waiting = asyncio.create_task(api.turn(await api.create(), None, "Hi"))
    await api.until_engines("stale")
    with refused(503, "stale_weights", match="wait_for_policy"):
        await api.call("GET", "/readyz")
    await api.set_policy(0)
    assert versions(await waiting) == [("0", 8)]


@both_ways
async def test_one_call_loads_new_weights_under_a_reply(api, engine, how):
    running = await held_turn(api, engine, await api.create(), how)
    status = await api.set_policy("1", path="/step-1")
    engine.release()
    turn = await running
    assert versions(turn) == [("default", 3), ("1", 5)]
    assert [weights for each in engine.completed for weights in each.weights] == ["base"] * 3 + ["/step-1"] * 5
    assert_exact(turn, engine.completed[-1], engine)
    engines = [{"url": engine.url, "state": "ready", "version": "1", "problem": None}]
    assert status == {"version": "1", "adapter": None, "engines": engines}


@pytest.mark.parametrize("version", ["1", "2"])
async def test_a_failed_load_keeps_the_engine_out_whoever_resumes_it(engine, tmp_path, version):
    engine.failing_paths.add("/broken")
    async with service(engine.url, tmp_path) as api:
        await api.set_policy("1", path="/step-1")
        with refused(502, "engine_error", match="collective_rpc method failed"):
            await api.set_policy(version, path="/broken")
        assert (await api.engine_states(), engine.scheduler.pause_mode) == (["stale"], "abort")
    engine.resume()
    async with service(engine.url, tmp_path, ready=False) as api:
        waiting = asyncio.create_task(api.turn(await api.create(), None, "Hi"))
        await api.until_engines("stale")
        await until_waiting(api)
        await api.set_policy(version, path="/good")
        assert versions(await waiting) == [(version, 8)]
    assert [set(exchange.weights) for exchange in engine.exchanges] == [{"/good"}]


async def test_naming_the_weights_resumes_an_engine_that_a_failed_load_left_paused(api, engine):
    engine.failing_paths.add("/broken")
    with refused(502, "engine_error"):
        await api.set_policy("1", path="/broken")
    await api.set_policy("1")
    assert versions(await api.turn(await api.create(), None, "Hi")) == [("1", 8)]


@pytest.mark.parametrize("has_routes", [True, False])
async def test_weights_that_the_trainer_moved_under_a_reply_start_it_again(api, engine, has_routes):
    engine.options.weight_routes = has_routes
    await api.set_policy("1")
    rollout = await api.create()
    running = await held_turn(api, engine, rollout)
    engine.weights = "moved"
    await api.set_policy("2")
    engine.release()
    turn = await running
    assert (versions(turn), turn["restarts"], set(engine.completed[-1].weights)) == ([("2", 8)], 1, {"moved"})
    assert (await api.call("POST", f"/rollouts/{rollout}/audit"))["samples"][0]["engine_version"] == "2"


async def test_weights_moved_in_a_pause_keep_the_reply(api, engine):
    await api.set_policy("1")
    running = await held_turn(api, engine, await api.create(), "streamed_turn")
    await engine.pause("keep")
    await api.set_policy("2")
    assert engine.scheduler.pause_mode == "keep"
    engine.resume()
    engine.release()
    assert versions(await running) == [("1", 3), ("2", 5)]


async def test_an_engine_without_the_routes_has_its_version_until_it_restarts(engine, tmp_path):
    engine.options.weight_routes = False
    async with service(engine.url, tmp_path) as api:
        with refused(400, "invalid_request", "path", "VLLM_SERVER_DEV_MODE"):
            await api.set_policy("1", path="/step-1")
        assert (await api.call("GET", "/policy"))["version"] is None
        await api.set_policy("1")
    async with service(engine.url, tmp_path) as api:
        rollout = await api.create()
        assert versions(await api.streamed_turn(rollout, None, "Hi")) == [("1", 8)]
        await restart(engine)
        await api.until_engines("stale")
        await api.set_policy("2")
        assert versions(await api.turn(rollout, None, "Hi")) == [("2", 8)]


async def test_no_version_shares_a_cache_with_another(api, engine):
    rollout, turn = await api.create(cache_salt="own"), None
    for version in (None, "1", None, "2", "2"):
        if version:
            await api.set_policy(version)
        turn = await api.turn(rollout, turn, [user(image_part(image()))])
    for names in (
        [each.request["cache_salt"] for each in engine.exchanges],
        [each.parts[0]["uuid"] for each in engine.exchanges],
    ):
        assert (len(names), len(set(names)), names[1]) == (5, 4, names[2])
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


@both_ways
async def test_open_rollouts_follow_a_lora_that_the_service_loads(api, engine, how):
    engine.options.adapters = ["own"]
    await api.set_policy("1", path="/lora-1", adapter="step-1")
    rollout = await api.create()
    running = await held_turn(api, engine, rollout, how)
    await api.set_policy("2", path="/lora-2", adapter="step-2")
    engine.release()
    turn = await running
    assert (versions(turn), turn["adapter"]) == ([("1", 3), ("2", 5)], "step-2")
    assert [weights for each in engine.completed for weights in each.weights] == ["/lora-1"] * 3 + ["/lora-2"] * 5
    assert (engine.loras, (await api.samples(rollout))[0]["adapter"]) == ({"step-2": "/lora-2"}, "step-2")
    assert (await api.turn(await api.create(adapter="own"), None, "Hi"))["adapter"] == "own"


@pytest.mark.parametrize("has_routes", [True, False])
@pytest.mark.parametrize(("name", "ending"), [("b", ([("1", 8)], "a")), ("a", ([("2", 8)], "a"))])
async def test_a_reply_keeps_the_version_of_a_lora_unless_that_was_replaced(api, engine, has_routes, name, ending):
    engine.options.adapters, engine.options.weight_routes = ["a", "b"], has_routes
    await api.set_policy("1", adapter="a")
    rollout = await api.create()
    running = await held_turn(api, engine, rollout)
    await api.set_policy("2", adapter=name)
    engine.release()
    first = await running
    second = await api.turn(rollout, first, "More")
    assert [(versions(turn), turn["adapter"]) for turn in (first, second)] == [ending, ([("2", 8)], name)]


async def test_a_stream_fails_retryably_when_its_weights_move_under_it(api, engine):
    rollout = await api.create()
    running = await held_turn(api, engine, rollout, "streamed_turn")
    await asyncio.sleep(0.1)  # for its first tokens to arrive
    await api.set_policy("1")
    with pytest.raises(Refused, match="engine_unavailable"):
        await running
    assert (await api.tree(rollout))["turns"] == []


@pytest.mark.parametrize(
    "body", [{}, {"version": ""}, {"version": "default"}, {"version": 1.5}, {"version": "1", "x": 1}]
)
async def test_a_bad_policy_changes_nothing(api, body):
    with refused(400, "invalid_request"):
        await api.call("PUT", "/policy", body)
    assert (await api.call("GET", "/policy"))["version"] is None


@pytest.mark.parametrize(
    ("update", "version", "weights"),
    [
        ({"path": "/lora-2", "adapter": "a"}, "2", "/lora-2"),
        ({"path": "/lora-2", "adapter": "b"}, "2", "/lora-2"),
        ({"path": "/step-2"}, "2", "/step-2"),
        ({"adapter": "own"}, "1", "/lora-1"),
    ],
)
async def test_a_request_that_reaches_the_engine_after_an_update_has_its_true_version(
    api, engine, monkeypatch, update, version, weights
):
    engine.options.adapters = ["own"]
    await api.set_policy("1", path="/lora-1", adapter="a")
    is_on_its_way, may_arrive, generate = asyncio.Event(), asyncio.Event(), Channel.generate

    async def slowly(*arguments):
        is_on_its_way.set()
        await may_arrive.wait()
        async for chunk in generate(*arguments):
            yield chunk

    monkeypatch.setattr(Channel, "generate", slowly)
    running = asyncio.create_task(api.turn(await api.create(), None, "Hi"))
    await is_on_its_way.wait()
    await api.set_policy("2", **update)
    may_arrive.set()
    assert (versions(await running), set(engine.completed[-1].weights)) == ([(version, 8)], {weights})


async def test_a_reply_starts_again_when_the_lora_that_its_rollout_named_is_replaced(api, engine):
    engine.loras["a"] = "old"
    await api.set_policy("1")
    running = await held_turn(api, engine, await api.create(adapter="a"))
    engine.loras["a"] = "new"
    await api.set_policy("2", adapter="a")
    engine.release()
    assert (versions(await running), set(engine.completed[-1].weights)) == ([("2", 8)], {"new"})


@pytest.mark.parametrize("path", [None, "/lora-2"])
async def test_a_replica_never_gives_its_old_lora_the_version_that_another_replica_set(api, engine, tmp_path, path):
    engine.loras |= {"a": "/lora-1", "b": "/lora-2"}
    async with service(engine.url, tmp_path / "other") as other:
        for replica in (api, other):
            await replica.set_policy("1", adapter="a", path=path and "/lora-1")
        await other.set_policy("2", adapter="b", path=path)
    waiting = asyncio.create_task(api.turn(await api.create(), None, "Hi"))
    await until_waiting(api)
    await api.set_policy("2", adapter="b", path=path)
    assert (versions(await waiting), set(engine.completed[-1].weights)) == ([("2", 8)], {"/lora-2"})


async def test_a_lora_mends_a_failed_lora_but_not_a_half_loaded_model(api, engine):
    engine.failing_paths.add("/broken")
    with refused(502, "engine_error"):
        await api.set_policy("1", path="/broken", adapter="a")
    assert await api.engine_states() == ["stale"]
    await api.set_policy("1", path="/lora", adapter="a")
    assert await api.engine_states() == ["ready"]
    with refused(502, "engine_error"):
        await api.set_policy("2", path="/broken")
    with refused(502, "engine_error", match="a LoRA cannot mend"):
        await api.set_policy("3", path="/lora", adapter="a")
    assert await api.engine_states() == ["stale"]


@pytest.mark.parametrize("has_routes", [True, False])
async def test_an_engine_that_lacks_the_named_lora_is_stale(api, engine, has_routes):
    engine.options.weight_routes = has_routes
    with refused(502, "engine_error", match="no LoRA named 'a'"):
        await api.set_policy("1", adapter="a")
    assert await api.engine_states() == ["stale"]


async def test_a_version_that_was_named_to_vllm_while_the_service_was_down_is_followed(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        await api.set_policy("1")
    engine.set_weight_version("2")
    async with service(engine.url, tmp_path, ready=False, pause_timeout=5) as api:
        assert versions(await api.turn(await api.create(), None, "Hi")) == [("2", 8)]
