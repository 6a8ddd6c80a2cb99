"""Each modality is tried before an engine gets turns, and one that fails is turned off by name."""

import asyncio
import logging

import pytest
from aiohttp import web

from tests.support.fake_engine import FakeEngine
from tests.support.fake_engine.routes import Routes
from tests.support.media import image, image_part, user, video, video_part
from tests.support.served import refused
from tests.support.service import OMNI, QWEN, eventually, service
from turnbridge.engine import pool

IMAGE_TURN, VIDEO_TURN = [user("Look:", image_part(image()))], [user("Look:", video_part(video()))]
NO_VIDEO = "At most 0 video(s) may be provided in one prompt."


class Trials:
    """Records the trials that fake engines get. `answers` holds, by modality, what to do in place of the usual."""

    def __init__(self):
        self.seen, self.answers = [], {}


@pytest.fixture
def trials(monkeypatch):
    generate, trials = Routes._generate, Trials()

    async def intercept(self, request):
        parts = (await request.json()).get("content_parts")
        modality = parts[0]["type"].removesuffix("_url") if parts else "text"
        if request.headers.get("X-Session-ID") == "turnbridge-probe":
            trials.seen += [modality] if parts else []
            if (answer := trials.answers.get(modality)) and (response := await answer(self._engine, request)):
                return response
        return await generate(self, request)

    monkeypatch.setattr(Routes, "_generate", intercept)
    return trials


def error(status, message="Something broke.", times=10**9, only=None):
    left = iter(range(times))

    async def answer(engine, request):
        if only in (None, engine) and next(left, None) is not None:
            return web.json_response({"error": {"message": message}}, status=status)
        return None

    return answer


async def problems(api):
    return " ".join((await api.call("GET", "/readyz")).get("problems", []))


async def test_each_modality_is_tried_once_before_the_service_is_ready(trials, tmp_path):
    async with FakeEngine(OMNI, decode_media=True) as engine, service(engine.url, tmp_path, OMNI) as api:
        assert trials.seen == ["audio", "image", "video"]
        assert await api.call("GET", "/readyz") == {"status": "ready"}
        assert await api.metric("media_sent_bytes_total") == 0


async def test_a_modality_that_the_engine_refuses_is_off_by_name(trials, tmp_path, caplog):
    trials.answers["video"] = error(400, NO_VIDEO)
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        cause = "Video input is turned off.*--limit-mm-per-prompt allows 0 of video"
        rollout = await api.create()
        with refused(400, "unsupported_content", "messages[0].content[1]", cause):
            await api.turn(rollout, None, VIDEO_TURN)
        assert not engine.exchanges
        await api.turn(rollout, None, IMAGE_TURN)
        assert "Video input is turned off" in await problems(api)
        (status,) = (await api.call("GET", "/policy"))["engines"]
        assert (status["state"], status["problem"]) == ("ready", await problems(api))
    assert [record.levelno for record in caplog.records if record.msg == "modality turned off"] == [logging.WARNING]


async def test_an_engine_that_rewrites_the_prompt_is_found_at_start(trials, tmp_path):
    async def drop_a_token(engine, request):
        body = await request.json()
        request._read_bytes = web.json_response(body | {"token_ids": body["token_ids"][:-1]}).body

    trials.answers["image"] = drop_a_token
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        with refused(400, "unsupported_content", match="Image input is turned off.*the tail differs at position"):
            await api.turn(await api.create(), None, IMAGE_TURN)
        await api.turn(await api.create(), None, VIDEO_TURN)


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
async def test_a_passing_fault_turns_nothing_off(trials, tmp_path, status):
    trials.answers["image"] = error(status, times=2)
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        assert not await problems(api)
        await api.turn(await api.create(), None, IMAGE_TURN)


async def test_a_dying_engine_is_not_blamed_on_the_modality(trials, tmp_path):
    async def die(engine, request):
        trials.answers = {"image": error(500, times=2), "text": error(500, times=1)}
        return web.Response(status=500)

    trials.answers["image"] = die
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        assert not await problems(api)


async def test_a_modality_comes_back_when_its_server_errors_end(trials, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_TRIAL_POLL", 0.05)
    trials.answers = {"image": error(400, "Bad image."), "video": error(500, "Out of memory.")}
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        with refused(400, "unsupported_content", match="Out of memory.*tried again"):
            await api.turn(await api.create(), None, VIDEO_TURN)
        trials.answers = {}

        async def is_back():
            return "Video" not in await problems(api)

        await eventually(is_back)
        await api.turn(await api.create(), None, VIDEO_TURN)
        assert trials.seen.count("image") == 1


async def test_a_restart_is_tried_again_and_a_lost_connection_is_not(trials, tmp_path):
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        rollout = await api.create()
        first = await api.turn(rollout, None, VIDEO_TURN)
        for connection in engine._runner.server.connections:
            connection.transport.close()
        await eventually(lambda: engine.num_probes > 4)
        await api.turn(rollout, first, "More")
        assert trials.seen == ["image", "video"]

        await engine.stop()
        trials.answers["video"] = error(400, NO_VIDEO)
        await engine.start()
        with refused(400, "unsupported_content", "parent", "Video input is turned off"):
            await api.turn(rollout, first, "More")

        await engine.stop()
        trials.answers = {}
        await engine.start()
        await api.turn(rollout, first, "More")


async def test_an_item_that_kills_the_engine_is_not_sent_for_ever(trials, tmp_path):
    async def restart(engine):
        await engine.stop()
        await engine.start()

    async def crash(engine, request):
        restarts.append(asyncio.create_task(restart(engine)))
        await asyncio.Future()

    restarts, trials.answers["video"] = [], crash
    async with FakeEngine(QWEN) as engine, service(engine.url, tmp_path) as api:
        assert trials.seen.count("video") == 3
        assert "Video input is turned off" in await problems(api)
        await api.turn(await api.create(), None, IMAGE_TURN)


async def test_a_context_too_short_for_the_item_proves_nothing(tmp_path):
    async with FakeEngine(QWEN, max_model_len=64, media_tokens=100) as engine, service(engine.url, tmp_path) as api:
        assert not await problems(api)


async def test_an_engine_that_lacks_a_modality_of_the_first_gets_no_turns(trials, tmp_path):
    async with FakeEngine(QWEN) as whole, FakeEngine(QWEN) as lacking:
        trials.answers["video"] = error(400, NO_VIDEO, only=lacking)
        async with service([whole.url, lacking.url], tmp_path) as api:
            await api.until_engines("ready", "mismatched")
            assert "modalities_off is ['video'], not []" in await problems(api)
            for _ in range(3):
                await api.turn(await api.create(), None, VIDEO_TURN)
            assert not lacking.exchanges
