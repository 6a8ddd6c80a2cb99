"""A call that its program gives up frees the engine."""

import asyncio
import signal
import sys
from contextlib import aclosing

import pytest

from tests.support.served import refused
from tests.support.service import eventually
from turnbridge.client import AsyncClient


async def until_cancelled(api, count):
    async def reached():
        return await api.metric('turns_total{outcome="cancelled"}') == count

    await eventually(reached)
    await eventually(lambda: not api.bridge.turns.tasks())


async def test_a_cancelled_turn_ends_even_when_the_service_is_full(start, engine):
    api = await start(max_requests=1)
    async with AsyncClient(api.url) as client:
        rollout = await client.create(max_turns=1)
        engine.hold()
        call = asyncio.create_task(rollout.turn("Hi"))
        await engine.until_held(1)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        await until_cancelled(api, 1)
        engine.release()
        await rollout.turn("Again")


async def test_a_stream_that_is_left_early_ends(client, api, engine):
    engine.options.token_delay, engine.options.reply_tokens = 0.05, 10_000
    async with aclosing((await client.create()).stream("Hi")) as pieces:
        await anext(pieces)
    await until_cancelled(api, 1)


PROGRAMS = {
    "blocking": "Client(URL).create().turn('Hi')",
    "closing": "with Client(URL) as client: client.create().turn('Hi')",
    "gathering": """
async def main():
    async with AsyncClient(URL) as client:
        rollout = await client.create()
        await asyncio.gather(*(rollout.turn('Hi') for _ in range(20)))
asyncio.run(main())""",
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_ctrl_c_ends_a_programs_turns(api, engine, name):
    count = 20 if name == "gathering" else 1
    start = "import asyncio, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    source = f"{start}\nfrom turnbridge.client import AsyncClient, Client\nURL = {api.url!r}\n{PROGRAMS[name]}"
    engine.hold()
    program = await asyncio.create_subprocess_exec(sys.executable, "-c", source, stderr=asyncio.subprocess.PIPE)
    await engine.until_held(count)
    program.send_signal(signal.SIGINT)
    _, errors = await program.communicate()
    assert errors.endswith(b"KeyboardInterrupt\n"), errors.decode()
    await until_cancelled(api, count)


async def test_giving_up_spares_a_turn_that_a_caller_still_waits_for(api, engine):
    rollout, key = await api.create(), {"Idempotency-Key": "k"}
    engine.hold()
    waiting = asyncio.create_task(api.turn(rollout, None, "Hi", headers=key))
    await engine.until_held(1)
    await api.call("POST", f"/rollouts/{rollout}/give-up", headers=key)
    engine.release()
    turn = await waiting
    await api.call("POST", f"/rollouts/{rollout}/give-up", headers=key)
    assert await api.turn(rollout, None, "Hi", headers=key) == turn
    with refused(400, "invalid_request", "Idempotency-Key"):
        await api.call("POST", f"/rollouts/{rollout}/give-up")
