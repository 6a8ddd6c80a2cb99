"""When requests may run: the gate that tests close, and vLLM's three ways to pause."""

import asyncio
import contextlib


class Run:
    """A request in flight."""

    def __init__(self, rank):
        self.rank = rank
        self.aborted = asyncio.Event()
        self.dropped = False  # the engine cut the connection, not the client


class Scheduler:
    def __init__(self):
        self.runs = set()
        self.weight_version = "default"
        self.pause_mode = None
        self.held = False
        self.num_blocked = 0
        self._changed = asyncio.Event()
        self._gate_moved = asyncio.Event()  # apart, or each arrival would wake every blocked request

    @contextlib.contextmanager
    def running(self, rank):
        self.runs.add(run := Run(rank))
        self.tell_observers()
        try:
            yield run
        finally:
            self.runs.remove(run)
            self.tell_observers()

    async def step(self, run, seconds):
        """Wait until `run` may sample, or is aborted."""
        if seconds:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await run.aborted.wait()
        if self.held or self.pause_mode == "keep":
            self.num_blocked += 1
            self.tell_observers()
            try:
                while not run.aborted.is_set() and (self.held or self.pause_mode == "keep"):
                    await self._gate_moved.wait()
            finally:
                self.num_blocked -= 1

    async def pause(self, mode):
        self.pause_mode = mode
        if mode == "abort":
            for run in self.runs:
                run.aborted.set()
        self.notify()
        if mode != "keep":
            await self.until(lambda: not self.runs or self.pause_mode is None)

    async def until(self, condition):
        while not condition():
            await self._changed.wait()

    def notify(self):
        self._gate_moved.set()
        self._gate_moved = asyncio.Event()
        self.tell_observers()

    def tell_observers(self):
        self._changed.set()
        self._changed = asyncio.Event()
