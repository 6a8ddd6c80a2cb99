"""Shares the event loop and the threads between callers, so that no caller's load makes another wait long."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

TEXT_COST = 64
"""Tokenising a character costs about as much as decoding, hashing and writing this many bytes."""
HEAVY = 2**21
"""Handling this many bytes takes a few milliseconds."""
_LIGHT = HEAVY // 16
"""No input of this size is slow. Above it, `cost` can be far off: a megabyte of JSON may be 100,000 keys."""
_SLOW_SECONDS = 0.025
_SUSPECT_SECONDS = 5.0
_PER_PASS = 4
_THREADS = ThreadPoolExecutor(thread_name_prefix="heavy")
"""Not the loop's default pool, where reads of files and of the index would queue behind heavy work."""


class Caller:
    """Whose work it is: one rollout's, or that of one of the operator's routes."""

    def __init__(self) -> None:
        self.thread = asyncio.Lock()
        """Each caller has one thread at a time."""
        self.num_waiting = 0
        self.is_slow_until = 0.0
        """After its work has held up the loop, all of it that is not light goes to a thread for a while."""


CALLER = ContextVar[Caller | None]("caller", default=None)
"""Set for each request. The tasks that it starts inherit it."""


async def offload(cost: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`cost` is in bytes to handle. Small work stays on the loop, because a thread would cost more than it does."""
    if cost < _LIGHT:
        return work(*args, **kwargs)
    caller, loop = CALLER.get() or Caller(), asyncio.get_running_loop()
    # A caller whose thread is busy has more under way. Many pieces in one pass would hold up the loop.
    if cost < HEAVY and caller.is_slow_until <= loop.time() and not caller.thread.locked():
        began = time.thread_time()
        try:
            return work(*args, **kwargs)
        finally:
            if time.thread_time() - began > _SLOW_SECONDS:
                caller.is_slow_until = loop.time() + _SUSPECT_SECONDS

    def release(_: object) -> None:
        """Threads share the GIL with the loop, so long work is not followed at once by more of the same caller's."""
        if caller.num_waiting and loop.time() - began > _SLOW_SECONDS:
            loop.call_later(_SLOW_SECONDS, caller.thread.release)
        else:
            caller.thread.release()

    caller.num_waiting += 1
    try:
        await caller.thread.acquire()
    finally:
        caller.num_waiting -= 1
    began, running = loop.time(), loop.run_in_executor(_THREADS, partial(work, *args, **kwargs))
    running.add_done_callback(release)  # only then, since a caller that hangs up cannot stop its thread
    try:
        return await asyncio.shield(running)
    finally:
        del running  # an error's traceback would lead back to it, and keep the arguments until the next collection


class Pacer:
    """Lets a few callers through in each pass of the loop, once each and in turn. Sockets are served in between."""

    def __init__(self) -> None:
        self._through: set[object] = set()
        self._waiting: dict[object, deque[asyncio.Future[None]]] = {}
        """By caller, the next one first."""

    async def wait(self) -> None:
        loop, caller = asyncio.get_running_loop(), CALLER.get() or object()
        if not self._through:
            loop.call_soon(self._next_pass)
        if len(self._through) < _PER_PASS and caller not in self._through:
            self._through.add(caller)
            return
        self._waiting.setdefault(caller, deque()).append(waiter := loop.create_future())
        await waiter

    def _next_pass(self) -> None:
        self._through.clear()
        while self._waiting and len(self._through) < _PER_PASS:
            if (caller := next(iter(self._waiting))) in self._through:
                break
            waiters = self._waiting.pop(caller)
            if not (waiter := waiters.popleft()).cancelled():
                waiter.set_result(None)
                self._through.add(caller)
            if waiters:
                self._waiting[caller] = waiters
        if self._through:
            asyncio.get_running_loop().call_soon(self._next_pass)
