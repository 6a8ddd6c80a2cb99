"""Readiness, and an engine that runs with the wrong flags."""

import asyncio

import pytest
from aiohttp import web

from tests.support.fake_engine import FakeEngine, Status
from tests.support.fake_engine.routes import Routes
from tests.support.media import user, video, video_part
from tests.support.served import refused
from tests.support.service import QWEN, eventually, service
from turnbridge.engine import pool


async def until_unready(api, cause):
    async def says_so():
        async with api.http.get("/readyz") as response:
            return response.status == 503 and cause in await response.text()

    await eventually(says_so)


async def test_liveness_export_and_delete_need_no_engine(start, engine):
    api = await start(engine_retry_timeout=0.1)
    rollout = await api.create()
    turn = await api.turn(rollout, None, "Hi")
    await engine.stop()
    await until_unready(api, "cannot be reached")
    assert (await api.call("GET", "/healthz"), await api.metric("engine_up")) == ({"status": "ok"}, 0)
    with refused(503, "engine_unavailable"):
        await api.turn(rollout, turn, "More")
    assert (await api.samples(rollout))[0]["token_ids"] == turn["token_ids"]
    await api.delete(rollout)
    await engine.start()
    await eventually(api.is_ready)


async def test_an_engine_with_another_vocabulary_is_never_used(tmp_path):
    async with (
        FakeEngine("HuggingFaceTB/SmolVLM-256M-Instruct") as engine,
        service(engine.url, tmp_path, ready=False) as api,
    ):
        await until_unready(api, "vocabulary")
        with refused(503, "engine_unavailable", match="vocabulary"):
            await api.turn(await api.create(), None, "Hi")
        assert not engine.exchanges


async def test_a_vllm_that_is_too_old_is_named_as_the_cause(engine, tmp_path):
    engine.options.shape = "0.29"
    async with service(engine.url, tmp_path, ready=False) as api:
        await until_unready(api, "vLLM 0.29.0")
        with refused(503, "engine_unavailable", match="needs vLLM 0.30 or later"):
            await api.turn(await api.create(), None, "Hi")


async def test_the_engine_has_its_own_key(engine, tmp_path):
    engine.options.api_key = "engine-key"
    async with service(engine.url, tmp_path, ready=False, api_key="engine-key") as api:
        await until_unready(api, "engine_api_key")
    async with service(f"{engine.url}/v1/", tmp_path, engine_api_key="engine-key") as api:
        await api.turn(await api.create(), None, "Hi")


@pytest.mark.parametrize("sampling", [{"temperature": 0.7}, {"top_p": 0.9}, {"top_k": 5}, {"repetition_penalty": 1.1}])
async def test_raw_logprobs_are_found_right_after_a_restart(api, engine, sampling):
    rollout = await api.create()
    first = await api.turn(rollout, None, "Hi", **sampling)
    await engine.stop()
    engine.options.logprobs_mode = "raw_logprobs"
    await engine.start()
    with refused(400, "invalid_request", f"sampling.{next(iter(sampling))}", "--logprobs-mode processed_logprobs"):
        await api.turn(rollout, first, "More", **sampling)
    await api.turn(rollout, first, "More", top_p=1, top_k=-1)
    await api.turn(rollout, first, "More", temperature=0, top_k=5)


async def test_an_operator_can_choose_raw_logprobs(start, engine):
    engine.options.logprobs_mode = "raw_logprobs"
    api = await start(logprobs_mode="raw_logprobs")
    rollout = await api.create()
    await api.turn(rollout, None, "Hi", temperature=0.7)
    (sample,) = await api.samples(rollout)
    assert (sample["logprobs_mode"], set(sample["temperatures"])) == ("raw_logprobs", {1.0})


async def test_a_busy_engine_is_probed_once_however_long_its_queue(tmp_path, monkeypatch):
    generate = Routes._generate

    async def queued(self, request):
        if not engine.num_probes:
            await asyncio.sleep(5.5)  # longer than either side keeps an idle connection
        return await generate(self, request)

    monkeypatch.setattr(Routes, "_generate", queued)
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path, ready=False) as api:
        await eventually(api.is_ready, timeout=30)
        assert engine.num_probes == 4  # a token, an image, a video, and a token for the weight version


async def test_every_probe_is_a_whole_chat_prompt(tmp_path, monkeypatch):
    generate, prompts = Routes._generate, []

    async def recording(self, request):
        prompts.append(engine.checkpoint.tokenizer.decode((await request.json())["token_ids"], False))
        return await generate(self, request)

    monkeypatch.setattr(Routes, "_generate", recording)
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path):
        assert prompts
        for prompt in prompts:
            assert prompt.startswith("<|im_start|>user\n")
            assert prompt.endswith("<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
async def test_the_500s_of_a_dead_engine_core_are_not_blamed_on_the_turn(tmp_path, monkeypatch, how):
    """vLLM's frontend outlives its core for a while. It answers 500 to each request, and 503 to /health."""

    async def health(self, request):
        return web.Response(status=503 if engine.exchanges else 200)

    monkeypatch.setattr(Routes, "_health", health)
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path, engine_retry_timeout=0.2) as api:
        engine.fail(*[Status(500, "The server had an error while processing your request.")] * 9)
        with refused(503, "engine_unavailable"):
            await getattr(api, how)(await api.create(), None, [user(video_part(video()))])


async def test_an_engine_without_the_weight_routes_is_not_asked_for_them_every_second(start, engine, monkeypatch):
    engine.options.weight_routes, asked, read_version = False, [], pool.read_version
    monkeypatch.setattr(pool, "read_version", lambda http: asked.append(http) or read_version(http))
    await start()
    await eventually(lambda: asked)
    await asyncio.sleep(2.5)
    assert len(asked) == 1
