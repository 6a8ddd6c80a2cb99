"""Several engines behind one service, and engines with several media caches."""

import asyncio

import pytest

from tests.support.fake_engine import FakeEngine, Hold, Routing
from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import QWEN, service
from turnbridge.engine import client, pool
from turnbridge.settings import load_settings


@pytest.fixture
async def other():
    async with FakeEngine(QWEN, routing=Routing(3, 2, 8), seed=1) as fake:
        yield fake


@pytest.fixture
async def both(engine, other, tmp_path):
    async with service([engine.url, other.url], tmp_path) as api:
        await api.until_engines("ready", "ready")
        yield api


def pictures(*seeds, side=8):
    return [user(*(image_part(noise_image(seed, (side, side))) for seed in seeds))]


def sessions(engine):
    return {exchange.headers["x-session-id"] for exchange in engine.exchanges}


def test_urls_may_be_listed_in_a_file_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text('model = "m"\nengine_url = ["http://a:1", "http://b:1/", "http://b:1"]')
    assert load_settings({}, tmp_path / "a.toml").engine_url == ["http://a:1", "http://b:1"]
    monkeypatch.setenv("TURNBRIDGE_ENGINE_URL", "http://c:1, unix:/d e.sock")
    assert load_settings({}, tmp_path / "a.toml").engine_url == ["http://c:1", "unix:/d e.sock"]


async def test_groups_spread_and_stay(both, engine, other):
    groups = [[await both.create(group=f"g{number}") for _ in range(3)] for number in range(4)]
    for _ in range(2):
        await asyncio.gather(*(both.turn(rollout, None, "Hi") for group in groups for rollout in group))
    homes = [[sessions(fake) >= set(group) for fake in (engine, other)] for group in groups]
    assert sorted(homes) == [[False, True]] * 2 + [[True, False]] * 2
    assert sessions(engine).isdisjoint(sessions(other))


async def test_a_new_group_goes_to_the_least_busy_engine(both, engine, other):
    engine.hold()
    busy = asyncio.create_task(both.turn(await both.create(), None, "Hi"))
    await engine.until_held()
    for _ in range(3):
        await both.turn(await both.create(), None, "Hi")
    engine.release()
    await busy
    assert (len(engine.exchanges), len(other.exchanges)) == (1, 3)


@pytest.mark.parametrize("fate", ["dies", "hangs", "loses its weights"])
async def test_a_rollout_moves_with_its_media(both, engine, other, fate, monkeypatch):
    await both.set_policy("1", path="/step-1")
    rollout = await both.create()
    first = await both.turn(rollout, None, pictures(1))
    engine.fail(Hold(2))
    running = asyncio.create_task(both.turn(rollout, first, pictures(2), headers={"Idempotency-Key": "k"}))
    await engine.until_held()
    if fate == "dies":
        await engine.stop()
    elif fate == "hangs":
        monkeypatch.setattr(pool, "_HEALTH_TIMEOUT", 0.5)
        engine.options.health_delay = 60
    else:
        engine.set_weight_version("default")
        engine.release()
    await running
    (sample,) = await both.samples(rollout)
    assert_exact(sample, other.completed[-1], other)
    assert {span["version"] for span in sample["weight_versions"]} == {"1"}
    assert engine.url in (await both.call("GET", "/readyz"))["problems"][0]


async def test_the_calls_of_a_lone_engine_that_hangs_end(start, engine, monkeypatch):
    monkeypatch.setattr(pool, "_HEALTH_TIMEOUT", 0.5)
    api = await start(engine_retry_timeout=0.1)
    engine.hold()
    engine.options.health_delay = 60
    with refused(503, "engine_unavailable", match="did not answer"):
        await api.turn(await api.create(), None, "Hi", headers={"Idempotency-Key": "k"})


async def test_an_engine_that_fails_an_update_is_left_out(both, engine, other):
    engine.failing_paths.add("/step-1")
    with refused(502, "engine_error", match=engine.url):
        await both.set_policy("1", path="/step-1")
    for _ in range(3):
        await both.turn(await both.create(), None, "Hi")
    assert (await both.engine_states(), len(other.exchanges)) == (["stale", "ready"], 3)


async def test_an_engine_that_missed_an_update_is_left_out(both, engine, other):
    await both.set_policy("1", path="/step-1")
    await engine.stop()
    status = await both.set_policy("2", path="/step-2")
    assert [each["state"] for each in status["engines"]] == ["down", "ready"]
    engine.set_weight_version("1")  # it was only cut off
    await engine.start()
    await both.until_engines("stale", "ready")
    assert "missed the change to '2'" in (await both.call("GET", "/policy"))["engines"][0]["problem"]
    await other.stop()
    await engine.stop()
    with refused(503, "engine_unavailable"):
        await both.set_policy("3")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"served_model_name": "another"}, "model is 'another'"),
        ({"max_model_len": 99}, "context_length is 99"),
        ({"logprobs_mode": "raw_logprobs"}, "logprobs_mode"),
        ({"routing": Routing(4, 2, 8)}, "routing_shape is (4, 2)"),
        ({"sampling_masks": True}, "has_sampling_mask"),
    ],
)
async def test_an_engine_that_disagrees_gets_no_turns(engine, tmp_path, options, cause):
    async with (
        FakeEngine(QWEN, **options) as odd,
        service([engine.url, odd.url], tmp_path, engine_retry_timeout=0) as api,
    ):
        await api.until_engines("ready", "mismatched")
        assert cause in (await api.call("GET", "/readyz"))["problems"][0]
        for _ in range(2):
            await api.turn(await api.create(), None, "Hi")
        await engine.stop()
        with refused(503, "engine_unavailable"):
            await api.turn(await api.create(), None, "Hi")
        assert odd.exchanges == []


@pytest.mark.parametrize("limit_is_known", [True, False])
async def test_more_media_than_one_request_may_decode_is_sent_in_batches(api, engine, limit_is_known, monkeypatch):
    engine.options.max_decode_bytes = 3 * 4 * 8 * 8
    if limit_is_known:
        monkeypatch.setattr(client, "_DECODE_BUDGET", 3 * 8 * 8)
    rollout, turn = await api.create(), None
    for seeds in ([0, 1], [2, 0], [3], [4, 5, 6, 7, 8]):
        turn = await api.turn(rollout, turn, pictures(*seeds))
    await engine.pause()
    engine.resume()
    await api.turn(rollout, turn, pictures(9))
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)
    assert (await api.call("POST", f"/rollouts/{rollout}/audit"))["samples"][0]["mismatch"] is None
    assert ([each.status for each in engine.exchanges].count(400) == 1) == limit_is_known


async def test_one_image_that_is_too_large_to_decode_is_refused(api, engine):
    engine.options.max_decode_bytes = 4 * 8 * 8
    with refused(400, "invalid_media", match="DECODE_BYTES"):
        await api.turn(await api.create(), None, [*pictures(1), *pictures(2, side=9)])


async def test_a_rollout_stays_with_one_of_several_api_servers(start, engine):
    engine.options.api_servers = 4
    api = await start()

    async def play(number):
        rollout, turn = await api.create(), None
        for step in range(4):
            turn = await api.turn(rollout, turn, pictures([number, step] if step else 0))
            await asyncio.sleep(5.5 if step == 2 else 0)  # longer than the engine keeps an idle connection

    await asyncio.gather(*map(play, range(12)))
    assert (
        await api.metric('engine_retries_total{reason="media_miss"}'),
        await api.metric("media_cache_hits_total"),
    ) == (0, 36)


async def test_changed_image_settings_are_named(api, engine):
    engine.options.media_tokens, rollout = 4, await api.create()
    first = await api.turn(rollout, None, pictures(1))
    engine.options.media_tokens = 6
    with refused(502, "prefix_mismatch", match="image settings have changed.*from 4 tokens to 6"):
        await api.turn(rollout, first, "More")
