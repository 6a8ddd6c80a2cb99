"""Errors and retries. A proxy between the client and the service loses and refuses what a test tells it to."""

import asyncio

import pytest
from aiohttp import web

from tests.support import media
from tests.support.fake_engine import Status
from tests.support.real_engine import free_port
from tests.support.service import service
from turnbridge import errors
from turnbridge.client import AsyncClient, ConnectionFailed, UnexpectedReply, audio_part, user


async def lose(request, reply):
    await reply()
    request.transport.abort()
    return web.Response()


async def cut(request, reply):
    whole = await reply()
    response = web.StreamResponse(headers={"Content-Length": str(len(whole.body))})
    await response.prepare(request)
    await response.write(whole.body[:10])
    request.transport.close()
    return response


def answer(status, body):
    async def fault(request, reply):
        return (
            web.json_response(body, status=status) if isinstance(body, dict) else web.Response(text=body, status=status)
        )

    return fault


def error(code):
    return {"error": {"code": code, "message": "No.", "param": None}}


@pytest.fixture
def faults():
    return []


@pytest.fixture
async def proxied(api, faults, aiohttp_server):
    """A client whose URL has a path prefix."""

    async def handle(request):
        async def reply():
            path = request.raw_path.removeprefix("/prefix").removeprefix("/replicas/a").removeprefix("/replicas/b")
            async with api.http.request(
                request.method, path, data=await request.read(), headers=request.headers
            ) as got:
                return web.Response(body=await got.read(), status=got.status)

        return await (faults.pop(0)(request, reply) if faults else reply())

    app = web.Application()
    app.router.add_route("*", "/prefix/{rest:.*}", handle)
    async with AsyncClient(str((await aiohttp_server(app)).make_url("/prefix"))) as client:
        yield client


@pytest.mark.parametrize("fault", [lose, cut, answer(503, "<h1>Down</h1>"), answer(429, error("overloaded"))])
async def test_every_call_survives_a_fault_and_samples_once(proxied, faults, engine, fault):
    async def streamed(text):
        return [event async for event in rollout.stream(text)][-1]

    rollout, results = await proxied.create(), []
    for call in (rollout.turn("a"), streamed("b"), rollout.finish(1), rollout.samples()):
        faults.append(fault)
        results.append(await call)
        assert not faults
    first, second, summary, (sample,) = results
    assert (sample.turns, summary.num_turns, len(engine.exchanges)) == ([first.id, second.id], 2, 2)


async def test_a_delete_whose_reply_was_lost_succeeds(proxied, faults):
    rollout = await proxied.create()
    faults += [lose, lose]  # aiohttp itself repeats an idempotent method once
    await rollout.delete()
    with pytest.raises(errors.RolloutNotFound):
        await rollout.delete()


async def test_listing_walks_the_replicas_behind_the_proxy(proxied, faults):
    ids = [(await proxied.create()).id for _ in range(3)]
    faults.append(answer(200, {"replicas": [{"name": "a"}, {"name": "b"}]}))
    assert [summary.id async for summary in proxied.rollouts(page_size=2)] == ids * 2


@pytest.mark.parametrize(
    "fault", [answer(200, "<html>"), answer(301, ""), answer(404, "Not Found"), answer(418, error("teapot"))]
)
async def test_a_reply_from_something_else_is_named(proxied, faults, fault):
    faults.append(fault)
    with pytest.raises(UnexpectedReply):
        await proxied.create()


async def test_a_turn_outlasts_a_restart(engine, tmp_path):
    port = free_port()
    async with service(engine.url, tmp_path, port=port) as api:
        rollout = await AsyncClient(api.url).create()
        first = await rollout.turn("a")
        engine.hold()
        second = asyncio.create_task(rollout.turn("b"))
        await engine.until_held(1)
    engine.release()
    async with service(engine.url, tmp_path, port=port):
        assert (await second).parent == first.id


async def test_a_service_that_is_not_there(engine, tmp_path):
    port = free_port()
    client = AsyncClient(f"http://127.0.0.1:{port}", retry_for=0.1)
    for call in (client.create(), client.wait_until_ready(0.1)):
        with pytest.raises(ConnectionFailed, match=str(port)):
            await call
    waiting = asyncio.create_task(client.wait_until_ready())
    async with service(engine.url, tmp_path, port=port, ready=False) as api:
        await waiting
        assert await api.is_ready()


async def test_an_engine_glitch_is_retried_twice(client, engine):
    rollout = await client.create()
    engine.fail(*[Status(501)] * 5)
    with pytest.raises(errors.EngineGlitch):
        await rollout.turn("a")
    assert len(engine.exchanges) == 3
    assert (await rollout.turn("a")).parent is None


@pytest.mark.parametrize(
    ("messages", "options", "kind", "param"),
    [
        ("a", {"temprature": 1}, errors.InvalidRequest, "sampling.temprature"),
        ("a", {"parent": "turn_0"}, errors.TurnNotFound, "parent"),
        (user("a", b"not an image"), {}, errors.InvalidMedia, "messages[0].content[1]"),
        (user(audio_part(media.audio())), {}, errors.UnsupportedContent, "messages[0].content[0]"),
        ("word " * 200_000, {}, errors.ContextLengthExceeded, "messages"),
        ({"role": "user", "content": object()}, {}, errors.InvalidRequest, None),
    ],
    ids=lambda value: getattr(value, "code", ""),
)
async def test_a_refusal_raises_its_class(client, engine, messages, options, kind, param):
    rollout = await client.create()
    with pytest.raises(kind) as caught:
        await rollout.turn(messages, **options)
    assert (type(caught.value), caught.value.param) == (kind, param)
    assert not engine.exchanges and rollout.last_turn is None


async def test_half_a_surrogate_pair_is_sent_and_read_as_a_replacement_character(client):
    rollout = await client.create()
    await rollout.turn("Cut \ud83d")
    assert (await rollout.tree()).turns[0].messages[0].content == "Cut \ufffd"


@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
async def test_a_reward_that_json_would_lose_is_refused(client, reward):
    with pytest.raises(errors.InvalidRequest, match="reward"):
        await (await client.create()).finish(reward)


@pytest.mark.parametrize("form", ["", "..", "{}/samples", "{}?x", "{}#x", "é %"])
async def test_an_id_stays_one_step_of_the_path(client, form):
    with pytest.raises(errors.RolloutNotFound):
        await client.rollout(form.format((await client.create()).id))
