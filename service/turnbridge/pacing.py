"""Keeps each pass of the event loop short when thousands of turns become ready at once."""

import asyncio
from collections import deque

_PER_PASS = 4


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
