"""Callers share the loop and the threads in turn."""

import asyncio
import threading
import time

from turnbridge.concurrency import CALLER, HEAVY, Caller, Pacer, offload


def start(caller, work):
    CALLER.set(caller)
    return asyncio.create_task(work)


async def test_one_caller_has_one_thread_even_if_it_hangs_up():
    greedy, gate, begun = Caller(), threading.Event(), []

    def block():
        begun.append(True)
        gate.wait(60)

    tasks = [start(greedy, offload(HEAVY, block)) for _ in range(100)]
    await asyncio.sleep(0)
    tasks.pop(0).cancel()
    try:
        assert await start(Caller(), offload(HEAVY, str, "neighbour")) == "neighbour"
        assert await asyncio.to_thread(str, "read") == "read"
        assert len(begun) <= 1
    finally:
        gate.set()
    await asyncio.gather(*tasks)
    assert len(begun) == 100


async def test_work_that_turned_out_slow_sends_its_callers_next_to_a_thread():
    def spin():
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass

    slow, here = Caller(), threading.get_ident()
    assert await start(slow, offload(HEAVY // 2, threading.get_ident)) == here
    await start(slow, offload(HEAVY // 2, spin))
    assert await start(slow, offload(HEAVY // 2, threading.get_ident)) != here
    assert await start(Caller(), offload(HEAVY // 2, threading.get_ident)) == here


async def test_the_pacer_takes_callers_in_turn_and_each_ones_work_in_order():
    pacer, order, greedy = Pacer(), [], Caller()

    async def go(name):
        await pacer.wait()
        order.append(name)

    tasks = [start(greedy, go(number)) for number in range(100)]
    tasks += [start(Caller(), go(name)) for name in "abcdefgh"]
    await asyncio.sleep(0)
    tasks.pop(50).cancel()
    await asyncio.gather(*tasks)
    assert set("abcdefgh") < set(order[:12])
    assert [name for name in order if isinstance(name, int)] == [*range(50), *range(51, 100)]
