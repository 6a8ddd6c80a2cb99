"""The blocking client: the asynchronous one, run on a thread of its own. Any number of threads may share it."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from turnbridge.client.async_client import AsyncClient, AsyncRollout

P = ParamSpec("P")
T = TypeVar("T")


async def _serve(started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]]) -> None:
    stop = asyncio.Event()
    started.set_result((asyncio.get_running_loop(), stop))
    await stop.wait()


def _stop(pid: int, loop: asyncio.AbstractEventLoop, stop: asyncio.Event, thread: threading.Thread) -> None:
    if pid == os.getpid():
        loop.call_soon_threadsafe(stop.set)
        if thread is not threading.current_thread():
            thread.join(5)


class _Loop:
    """An event loop on a thread, which ends when this object is dropped."""

    def __init__(self) -> None:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()
        thread = threading.Thread(target=asyncio.run, args=(_serve(started),), name="turnbridge-client", daemon=True)
        thread.start()
        self.loop, stop = started.result()
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.loop, stop, thread)


class Runner:
    """A thread survives neither a fork nor pickling, so each process starts its own."""

    def __init__(self) -> None:
        self._loops: dict[int, _Loop] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_loops": {}}

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        pid = os.getpid()
        own = self._loops.get(pid) or self._loops.setdefault(pid, _Loop())  # the loser of a race is dropped
        return asyncio.run_coroutine_threadsafe(work, own.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def iterate(self, items: AsyncGenerator[T]) -> Generator[T]:
        """When it is dropped before its end, its loop closes `items`."""

        async def step() -> list[T]:
            async for item in items:
                return [item]
            return []

        while found := self.run(step()):
            yield found[0]

    def close(self) -> None:
        if own := self._loops.pop(os.getpid(), None):
            own.stop()


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: "Client | Rollout", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(method(self._inner, *args, **kwargs))

    return call


def _iterating(method: Callable[Concatenate[Any, P], AsyncGenerator[T]]) -> Callable[Concatenate[Any, P], Generator[T]]:
    @wraps(method)
    def call(self: "Client | Rollout", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        return self._runner.iterate(method(self._inner, *args, **kwargs))

    return call


class Rollout:
    def __init__(self, inner: AsyncRollout, runner: Runner) -> None:
        self.id = inner.id
        self.base_url = inner.base_url
        self.anthropic_base_url = inner.anthropic_base_url
        self.api_key = inner.api_key
        self._inner = inner
        self._runner = runner

    def __repr__(self) -> str:
        return f"<Rollout {self.id}>"

    @property
    def last_turn(self) -> str | None:
        """The id of the turn that the next goes on from, unless it names a parent."""
        return self._inner.last_turn

    turn = _blocking(AsyncRollout.turn)
    stream = _iterating(AsyncRollout.stream)
    finish = _blocking(AsyncRollout.finish)
    samples = _blocking(AsyncRollout.samples)
    tree = _blocking(AsyncRollout.tree)
    audit = _blocking(AsyncRollout.audit)
    delete = _blocking(AsyncRollout.delete)


def _attaching(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, AsyncRollout]],
) -> Callable[Concatenate["Client", P], Rollout]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Rollout:
        return Rollout(self._runner.run(method(self._inner, *args, **kwargs)), self._runner)

    return call


class Client:
    """`AsyncClient` with blocking calls."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 300) -> None:
        self._inner = AsyncClient(url, api_key, retry_for=retry_for)
        self._runner = Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End its thread and connections, as also happens when it and its rollouts are dropped."""
        self._runner.close()

    wait_until_ready = _blocking(AsyncClient.wait_until_ready)
    create = _attaching(AsyncClient.create)
    rollout = _attaching(AsyncClient.rollout)
    set_policy = _blocking(AsyncClient.set_policy)
    policy = _blocking(AsyncClient.policy)
    forget_policy = _blocking(AsyncClient.forget_policy)
    rollouts = _iterating(AsyncClient.rollouts)
    groups = _iterating(AsyncClient.groups)
    samples = _iterating(AsyncClient.samples)
    delete = _blocking(AsyncClient.delete)
