"""The policy, the pool and the media cache on real vLLM."""

import asyncio
import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from tests.engine.processes import command_line, launching, vllm_of
from tests.engine.rollouts import assert_media, forward_passes, play, served
from tests.engine.vllm_client import Vllm
from tests.support.media import image, image_part, noise_image, user
from tests.support.real_engine import ENGINES, START_TIMEOUT, free_port, started
from tests.support.served import refused
from tests.support.service import QWEN, Api, eventually, routing_of, service

pytestmark = [pytest.mark.extra, pytest.mark.engine]

NUM_ROLLOUTS, NUM_TOKENS = 6, 60
SHORT = {"max_tokens": 4}
FIVE_STOPS = ["one", "two", "three", "four", "five"]
MISSES = 'engine_retries_total{reason="media_miss"}'


def look(*seed):
    return user(image_part(noise_image(seed)), "Describe it.")


def versions_of(*samples):
    return {span["version"] for sample in samples for span in sample["weight_versions"]}


async def assert_sampled_by(folders, *samples):
    """`folders` has a checkpoint for each version. That one gives the logprobs of its tokens, and no other does."""
    assert versions_of(*samples) == set(folders)
    # These samples have no seed, and among so many tokens the placeholder ban moves a few logprobs by over 5e-4.
    banned = [sample | {"banned": [*map(int, sample["mm_token_type_id_map"])]} for sample in samples]
    passes = dict(zip(folders, await forward_passes(folders.values(), banned), strict=True))
    for version, results in passes.items():
        for sample, result in zip(samples, results, strict=True):
            gaps = np.abs(np.subtract(sample["logprobs"], result["logprobs"]))
            spans = sample["weight_versions"]
            assert sum(span["end"] - span["start"] for span in spans) == sum(sample["sampled"])
            for span in spans:
                gap = gaps[span["start"] : span["end"]].max()
                if span["version"] == version:
                    assert gap < 5e-4, span
                elif span["end"] - span["start"] >= 4:
                    assert gap > 1e-2, span


async def until_sampled(engine, count):
    """Returns when the engine has sampled this many more tokens."""
    async with Vllm(engine.url) as vllm, asyncio.timeout(300):
        target = await vllm.metric("vllm:generation_tokens_total") + count
        while await vllm.metric("vllm:generation_tokens_total") < target:
            await asyncio.sleep(0.05)


async def under_load(api, engine, *updates):
    """Rollouts of image turns, every other one streamed, that go on until one turn after the last update."""
    rollouts = [await api.create(sampling={"max_tokens": NUM_TOKENS, "ignore_eos": True}) for _ in range(NUM_ROLLOUTS)]
    turns, is_updated = [], asyncio.Event()

    async def work(index):
        turn, is_last = None, False
        while not is_last:
            is_last = is_updated.is_set()
            turn = await (api.streamed_turn if index % 2 else api.turn)(
                rollouts[index], turn, [look(index, len(turns))]
            )
            turns.append(turn)

    async with asyncio.TaskGroup() as group:
        for index in range(NUM_ROLLOUTS):
            group.create_task(work(index))
        for update in updates:
            await until_sampled(engine, NUM_ROLLOUTS * NUM_TOKENS // 3)
            await api.set_policy(**update)
        is_updated.set()
    assert any(len(turn["weight_versions"]) > 1 for turn in turns), "no update fell inside a reply"
    return [sample for rollout in rollouts for sample in await api.samples(rollout)]


@pytest.fixture
async def api(lora_engine, tmp_path):
    """The engine has the model's own weights, as version 0."""
    async with service(lora_engine.url, tmp_path, ready=False) as api:
        await api.set_policy(0, path=QWEN)
        yield api


async def test_a_full_reload_under_load(api, lora_engine, weights):
    folders = {"1": weights / "step-1", "2": weights / "step-2"}
    updates = [{"version": version, "path": str(folder)} for version, folder in folders.items()]
    await assert_sampled_by({"0": QWEN} | folders, *await under_load(api, lora_engine, *updates))


async def test_a_lora_that_is_renamed_at_each_step_under_load(api, lora_engine, weights):
    updates = [{"version": step, "path": str(weights / f"lora-{step}"), "adapter": f"step-{step}"} for step in (1, 2)]
    samples = await under_load(api, lora_engine, *updates)
    assert {sample["adapter"] for sample in samples} == {"step-2"}
    async with Vllm(lora_engine.url) as vllm:
        assert [card["id"] for card in json.loads(await vllm.get("/v1/models"))["data"]] == [QWEN, "step-2"]
    await assert_sampled_by({"0": QWEN, "1": weights / "merged-1", "2": weights / "merged-2"}, *samples)


@pytest.mark.parametrize("broken", ["wrong-shape", "stray-tensor"])
async def test_a_failed_reload_holds_turns_until_a_good_one(api, lora_engine, weights, broken):
    """After a wrong shape, vLLM's next load fails too, and the one after that succeeds with a wrong layer."""
    rollout = await api.create(sampling={"max_tokens": 300, "ignore_eos": True})
    running = asyncio.create_task(api.turn(rollout, None, [look(0)]))
    await until_sampled(lora_engine, 10)
    with refused(502, "engine_error", match="gets no turns until it is mended"):
        await api.set_policy(1, path=str(weights / broken))
    lora_engine.post("/resume")  # as a trainer's `finally` would
    with refused(503, "stale_weights", match="did not finish loading"):
        await api.call("GET", "/readyz")
    assert await api.metric("turns_held") == 1

    await api.set_policy(1, path=str(weights / "step-1"))
    await running
    await assert_sampled_by({"0": QWEN, "1": weights / "step-1"}, *await api.samples(rollout))


async def test_a_rollout_outlives_its_engine_which_comes_back_without_its_weights(lora_engine, weights, tmp_path):
    def start():
        return asyncio.to_thread(stack.enter_context, started(ENGINES["lora_engine"], port))

    port, stack, step = free_port(), ExitStack(), weights / "step-1"
    try:
        mortal = await start()
        async with service([mortal.url, lora_engine.url], tmp_path, ready=False) as api:
            await api.set_policy(1, path=str(step))
            await api.until_engines("ready", "ready")
            rollout = await api.create()
            first = await api.turn(rollout, None, [look(1)], **SHORT)
            running = asyncio.create_task(api.turn(rollout, first, [look(2)], max_tokens=300, ignore_eos=True))
            await until_sampled(mortal, 10)
            mortal.kill()
            await running
            assert await api.engine_states() == ["down", "ready"]

            await start()
            await api.until_engines("stale", "ready")
            assert "as after a restart" in (await api.call("GET", "/readyz"))["problems"][0]
            beside_a_stale_one = [await play(api, look(3, index), sampling=SHORT) for index in range(2)]
            await api.set_policy(1, path=str(step))
            await api.until_engines("ready", "ready")
            on_the_mended_one = asyncio.create_task(until_sampled(mortal, 10))
            on_both = [await play(api, look(4, index), sampling={"max_tokens": 40}) for index in range(2)]
            await on_the_mended_one
            (moved,) = await api.samples(rollout)
    finally:
        await asyncio.to_thread(stack.close)
    assert_media(moved, ("image", noise_image([1])), ("image", noise_image([2])))
    assert len(routing_of(moved)) == len(moved["token_ids"]) - 1
    await assert_sampled_by({"1": step}, moved, *(sample for _, sample in beside_a_stale_one + on_both))


async def test_88_screenshots_go_on_after_a_pause_and_pass_their_audit(api, lora_engine):
    screenshots = [image((number, 0, 0), (1920, 1080), compress_level=1) for number in range(88)]
    rollout, turn = await api.create(sampling=SHORT), None
    for at in range(0, 88, 22):
        turn = await api.turn(rollout, turn, [user(*map(image_part, screenshots[at : at + 22]))])
    lora_engine.post("/pause")
    lora_engine.post("/resume")
    await api.turn(rollout, turn, "What changed?")
    assert await api.metric(MISSES) == 1
    assert_media(*await api.samples(rollout), *(("image", data) for data in screenshots))
    (found,) = (await api.call("POST", f"/rollouts/{rollout}/audit"))["samples"]
    assert (found["mismatch"], found["logprobs"]["num_tokens"]) == (None, 20)
    assert found["logprobs"]["max"] < 1e-3


async def test_two_api_servers_seldom_miss_media_and_take_a_new_policy(two_server_engine, weights, tmp_path):
    async def go_on(index, steps):
        for step in steps:
            await asyncio.sleep(6 if step in (3, 6) else 0)  # longer than vLLM keeps an idle connection
            turns[index] = await api.turn(rollouts[index], turns[index], [look(index, step)])

    async with service(two_server_engine.url, tmp_path, ready=False) as api:
        await api.set_policy(0, path=QWEN)
        rollouts, turns = [await api.create(sampling=SHORT) for _ in range(12)], [None] * 12
        await asyncio.gather(*(go_on(index, range(8)) for index in range(12)))
        assert api.bridge.engines.info.has_many_frontends
        misses, hits = await api.metric(MISSES), await api.metric("media_cache_hits_total")
        assert (misses + hits, misses < 0.02 * 84) == (84, True)

        under_way = asyncio.gather(*(go_on(index, (8, 9)) for index in range(12)))
        await api.set_policy(1, path=str(weights / "step-1"))
        await under_way
        samples = [sample for rollout in rollouts for sample in await api.samples(rollout)]
    await assert_sampled_by({"0": QWEN, "1": weights / "step-1"}, *samples)


async def test_a_trainer_moves_the_weights_of_an_engine_without_the_routes(stock_engine, weights, tmp_path):
    """It overwrites one LoRA, so that vLLM would answer the second step from the first one's prefix cache."""
    folder, cached = tmp_path / "lora", []
    async with served(stock_engine, tmp_path / "data") as api, Vllm(stock_engine.url) as vllm:
        with refused(400, "invalid_request", "path", "VLLM_SERVER_DEV_MODE"):
            await api.set_policy(1, path=QWEN)
        rollout, turn = await api.create(sampling={"max_tokens": 8}), None
        for step in (1, 2):
            shutil.copytree(weights / f"lora-{step}", folder, dirs_exist_ok=True)
            load = {"lora_name": "policy", "lora_path": str(folder), "load_inplace": True}
            assert (await vllm.session.post("/v1/load_lora_adapter", json=load)).status == 200
            await api.set_policy(step, adapter="policy")
            for index in range(2):
                turn = await api.turn(rollout, turn, [look(step, index), user("Go on. " * 50)])
                cached.append(turn["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
        samples = await api.samples(rollout)
    assert cached == [False, True, False, True]
    await assert_sampled_by({"1": weights / "merged-1", "2": weights / "merged-2"}, *samples)


async def test_a_grammar_and_a_forced_call_apply_under_a_reasoning_parser(stock_engine, tmp_path):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "radar", "parameters": city | {"additionalProperties": False}}}
    async with served(stock_engine, tmp_path) as api:
        turn = await api.turn(await api.create(), None, "Hi", max_tokens=20, structured_outputs={"regex": "yes|no"})
        assert turn["message"]["content"] in ("yes", "no")
        body = {"model": "m", "messages": [user("Hi")], "tools": [tool], "max_tokens": 200, "seed": 0}
        body |= {"tool_choice": "required", "parallel_tool_calls": False}
        reply = await api.call("POST", f"/rollouts/{await api.create()}/v1/chat/completions", body)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("radar", {"city": "Oslo"})


async def test_five_stop_strings_are_refused_with_the_limit(stock_engine, tmp_path):
    async with served(stock_engine, tmp_path) as api:
        rollout = await api.create(sampling=SHORT)
        with refused(400, "invalid_request", "sampling.stop", "4.*VLLM_MAX_STOP_STRINGS"):
            await api.turn(rollout, None, "Hi", stop=FIVE_STOPS)
        assert (await api.turn(rollout, None, "Hi", stop=FIVE_STOPS[:4]))["finish_reason"] == "length"


async def test_a_child_on_its_private_socket_takes_a_policy_and_five_stop_strings(weights, tmp_path):
    flags = ("--wait-for-policy", "--", *ENGINES["vl_engine"].flags)
    with launching(tmp_path, QWEN, *flags) as process:
        process.wait_until("/healthz")
        async with Api(process.url) as api:

            async def has_loaded():
                return await api.engine_states() == ["stale"]

            await eventually(has_loaded, START_TIMEOUT)
            assert "--uds" in command_line(vllm_of(process))
            await api.set_policy(1, path=str(weights / "step-1"))
            _, sample = await play(api, look(1), sampling={"max_tokens": 8, "stop": FIVE_STOPS})
    await assert_sampled_by({"1": weights / "step-1"}, sample)
