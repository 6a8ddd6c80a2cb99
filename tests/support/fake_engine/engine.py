"""The fake engine's state, and the controls that tests use."""

import asyncio
import collections
import random
import time

from aiohttp import web

from tests.support.fake_engine.checkpoint import load_checkpoint
from tests.support.fake_engine.options import Options
from tests.support.fake_engine.prompts import MediaCache
from tests.support.fake_engine.routes import Routes
from tests.support.fake_engine.sampler import Sampler
from tests.support.fake_engine.scheduler import Scheduler


class FakeEngine:
    """`model` is a folder or a Hub name. The other keywords are the fields of `Options`."""

    def __init__(self, model, *, host="127.0.0.1", port=0, uds=None, respond=None, **options):
        self.options = Options(**options)
        self.model_name = self.options.served_model_name or str(model)
        self.checkpoint = load_checkpoint(str(model))
        self.host, self.port, self.uds = host, port, uds
        # Called with the Exchange when the script is empty. It gives a text, a list of ids, or None for random words.
        self.respond = respond
        self.exchanges = []
        self.num_requests = self.num_bytes = self.num_probes = 0
        self.num_sampled = collections.Counter()  # by rank
        self.sampler = Sampler(self.checkpoint, self.options)
        self.scheduler = Scheduler()
        self.caches = collections.defaultdict(MediaCache)  # by rank and API server
        self.started_at = time.time()
        self.weights = "base"  # what it really holds, whatever version it reports
        self.loras = {}  # the path of each that was loaded, by name
        self.failing_paths = set()  # loading one of these fails half-way
        self.has_failed_load = False
        self._faults = collections.deque()
        self._runner = None

    @property
    def url(self):
        return f"unix:{self.uds}" if self.uds else f"http://{self.host}:{self.port}"

    @property
    def completed(self):
        """The exchanges that got a reply, aborted ones included."""
        return [exchange for exchange in self.exchanges if exchange.status == 200]

    async def start(self):
        """Listen, on the same port as last time."""
        self._runner = web.AppRunner(
            Routes(self).app(), handler_cancellation=True, access_log=None, keepalive_timeout=5, shutdown_timeout=1
        )
        await self._runner.setup()
        if self.uds:
            await web.UnixSite(self._runner, self.uds, backlog=8192).start()
        else:
            await web.TCPSite(self._runner, self.host, self.port, backlog=8192).start()
            self.port = self._runner.addresses[0][1]

    async def stop(self):
        """Crash: cut every connection, and forget the media, the pause and the weights. The record and script stay."""
        runner, self._runner = self._runner, None
        if runner is None:
            return
        for run in self.scheduler.runs:
            run.dropped = True
        for site in runner.sites:
            await site.stop()
        for connection in runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()
        self.clear_media_cache()
        self.resume()
        self.set_weight_version("default")
        self.weights, self.loras, self.started_at = "base", {}, time.time()
        self.has_failed_load = False

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *error):
        await self.stop()

    def script(self, *replies):
        """Queue replies, each a text or a list of ids. One that does not end in the stop token gets it."""
        self.sampler.script.extend(replies)

    def fail(self, *faults):
        """Queue faults. Each request takes one."""
        self._faults.extend(faults)

    def admit(self, exchange):
        self.num_requests += 1
        self.num_bytes += exchange.num_bytes
        if self.options.record:
            self.exchanges.append(exchange)
        self.scheduler.tell_observers()
        return self._faults.popleft() if self._faults else None

    def server_of(self, request):
        """The API server that took the request's connection."""
        return random.Random(str(request.transport.get_extra_info("peername"))).randrange(self.options.api_servers)

    def hold(self):
        """Close the gate: requests are accepted, and sample nothing until `release`."""
        self.scheduler.held = True

    def release(self):
        self.scheduler.held = False
        self.scheduler.notify()

    async def until(self, condition, timeout=30):
        """Wait for `condition()`, which is tried whenever a request arrives, blocks or ends."""
        async with asyncio.timeout(timeout):
            await self.scheduler.until(condition)

    async def until_held(self, count=1):
        """Wait until `count` requests stand at the gate, or frozen by a `keep` pause."""
        await self.until(lambda: self.scheduler.num_blocked >= count)

    async def until_idle(self):
        await self.until(lambda: not self.scheduler.runs)

    async def pause(self, mode="abort", clear_cache=True):
        await self.scheduler.pause(mode)
        if clear_cache:
            self.clear_media_cache()

    def resume(self):
        self.scheduler.pause_mode = None
        self.scheduler.notify()

    def set_weight_version(self, version):
        self.scheduler.weight_version = version

    def clear_media_cache(self):
        self.caches.clear()
