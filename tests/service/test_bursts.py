"""Many answers at once: what is read of them before the byte budget has room."""

import asyncio
from contextlib import closing

import pytest
from aiohttp import web

from turnbridge.budget import ByteBudget, Hold, Stage
from turnbridge.concurrency import Pacer
from turnbridge.engine.answers import read_streamed
from turnbridge.engine.protocol import EngineInfo, GenerateRequest
from turnbridge.engine.sockets import EngineHttp, ReadAhead
from turnbridge.wire.events import event
from turnbridge.wire.sampling import Sampling

NUM_TOKENS = 6400
REQUEST = GenerateRequest(token_ids=[1], sampling=Sampling(max_tokens=NUM_TOKENS))
INFO = EngineInfo("model", 2**20, "processed_logprobs", False, False, 1, None)


def tokens(count, finish_reason=None):
    logprobs = {"content": [{"token_id": 7, "logprob": -0.5}] * count}
    return event({"choices": [{"token_ids": [7] * count, "logprobs": logprobs, "finish_reason": finish_reason}]})


@pytest.fixture(params=["tcp", "unix"])
async def serving(request, tmp_path_factory):
    """Gives a client of a server that answers every request with the same pieces, and then awaits `after`."""
    made = []

    async def start(*pieces, after=lambda: asyncio.sleep(0)):
        async def answer(request):
            await (response := web.StreamResponse()).prepare(request)
            for piece in pieces:
                await response.write(piece)
            await after()
            return response

        app = web.Application()
        app.router.add_get("/", answer)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        if request.param == "tcp":
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        else:
            await web.UnixSite(runner, path := tmp_path_factory.mktemp("s") / "s", backlog=512).start()
            url = f"unix:{path}"
        made.extend([runner.cleanup, (http := EngineHttp(url, None, ahead := ReadAhead())).close])
        return http, ahead

    yield start
    for close in reversed(made):
        await close()


async def test_streams_that_are_behind_are_read_a_few_at_a_time(serving):
    http, _ = await serving(tokens(128) * (NUM_TOKENS // 128 - 1) + tokens(128, "length"))
    budget, pacer, progress, under_way = ByteBudget(2**23), Pacer(), {}, []

    async def read(number):
        with closing(Hold(budget, str(number))) as hold:
            async with http.open("/", hold=hold) as response:
                async for chunk in read_streamed(response, REQUEST, INFO, hold, pacer):
                    progress[number] = progress.get(number, 0) + len(chunk.token_ids)
                    under_way.append(sum(NUM_TOKENS // 2 < count < NUM_TOKENS for count in progress.values()))

    await asyncio.gather(*map(read, range(64)))
    assert list(progress.values()) == [NUM_TOKENS] * 64
    assert max(under_way) <= 16
    assert budget.num_held == 0


async def test_a_stream_that_has_caught_up_holds_no_room(serving):
    http, _ = await serving(tokens(128) * 20, after=asyncio.Future)
    budget, held = ByteBudget(2**23), []

    async def read():
        async with http.open("/", hold=(hold := Hold(budget, "rollout"))) as response:
            async for _ in read_streamed(response, REQUEST, INFO, hold, Pacer()):
                held.append(budget.num_held)

    reading = asyncio.create_task(read())
    async with asyncio.timeout(30):
        while len(held) < 20:
            await asyncio.sleep(0.01)
    assert (max(held) > 0, budget.num_held) == (True, 0)
    reading.cancel()


async def test_with_thousands_of_calls_little_is_read_of_an_answer_that_has_no_room(serving):
    http, ahead = await serving(answer := bytes(range(256)) * 4096)
    ahead.num_calls += 4096
    hold = Hold(ByteBudget(2**27), "rollout")
    async with http.open("/", hold=hold) as response:
        await asyncio.sleep(0.2)
        assert 0 < response.content.total_bytes <= 2**15
        await hold.take(2**21, Stage.ENGINE_ANSWER)
        assert await response.read() == answer
