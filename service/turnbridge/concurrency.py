"""Keeps the event loop responsive: large work goes to a thread, and a burst of turns is let through a few at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

TEXT_COST = 64
"""Tokenising a character costs about as much as decoding, hashing and writing this many bytes."""
HEAVY = 2**21
"""Handling this many bytes takes a few milliseconds."""
_PER_PASS = 4


async def offload(cost: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`cost` is in bytes to handle. Small work stays on the loop, because a thread would cost more than it does."""
    return work(*args, **kwargs) if cost < HEAVY else await asyncio.to_thread(work, *args, **kwargs)


class Pacer:
    """Lets a few callers through in each pass of the loop, in order. Probes and sockets are served in between."""

    def __init__(self) -> None:
        self._num_through = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        if not self._num_through:
            asyncio.get_running_loop().call_soon(self._next_pass)
        if self._num_through < _PER_PASS:
            self._num_through += 1
            return
        self._waiting.append(asyncio.get_running_loop().create_future())
        await self._waiting[-1]

    def _next_pass(self) -> None:
        self._num_through = 0
        while self._waiting and self._num_through < _PER_PASS:
            if not (waiter := self._waiting.popleft()).cancelled():
                waiter.set_result(None)
                self._num_through += 1
        if self._num_through:
            asyncio.get_running_loop().call_soon(self._next_pass)
