"""The tests' fake engine as a process, with replies cut from the corpus and a note of how long each took."""

import asyncio
import json
import socket
import sys
import time
import zlib
from array import array
from contextlib import asynccontextmanager, suppress

import msgspec
import uvloop
from aiohttp import web

from benchmarks import inputs
from benchmarks.processes import child, new_session, raise_file_limit
from tests.support.fake_engine import FakeEngine, Routing
from tests.support.fake_engine.routes import Routes
from turnbridge.engine.protocol import GENERATE

ROUTING = Routing(layers=48, top_k=8, experts=128)
_LABEL_TOKENS = 20  # the end of a prompt that holds the step's label and the generation prompt


class Traffic(msgspec.Struct):
    """What the engine saw since it was last asked."""

    num_requests: int = 0
    num_bytes: int = 0
    num_bridged: int = 0  # requests that skipped the routing of a stored prefix
    seconds: list[float] = []


class _Burst:
    """Gives every copy of one request the same ready answer, all at once. No real engine could write them so fast."""

    def __init__(self, request, body, headers):
        self.request, self.num_waiting, self.released = request, 0, asyncio.Event()
        self._body = memoryview(body)
        self._headers = {name: headers[name] for name in ("Content-Type", "Content-Length") if name in headers}

    async def answer(self, request):
        self.num_waiting += 1
        # Thousands of full send buffers would use up the TCP memory of a small machine, and stall all its connections.
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        await self.released.wait()
        response = web.StreamResponse(headers=self._headers)
        await response.prepare(request)
        with suppress(ConnectionError):
            for at in range(0, len(self._body), 2**18):
                await response.write(self._body[at : at + 2**18])
        return response


class _Server:
    def __init__(self, model):
        options = {"routing": ROUTING, "media_tokens": inputs.SCREEN_TOKENS, "max_model_len": 2**20, "record": False}
        self._engine = FakeEngine(model, respond=self._reply, **options)
        self._encode = self._engine.checkpoint.encode
        source = inputs.corpus()
        self._code_ids = self._encode("".join(source[at : at + 4000] for at in range(0, len(source), 40_000)))
        self._traffic = Traffic()
        self._last_request = b""
        self._burst = None

    def _reply(self, exchange):
        """`reply_tokens` ids with the stop token: a piece of code, and then a call if the prompt offers tools."""
        self._traffic.num_requests += 1
        self._traffic.num_bytes += exchange.num_bytes
        self._traffic.num_bridged += bool(exchange.params.get("routed_experts_prompt_start"))
        key = zlib.crc32(array("I", exchange.prompt[-_LABEL_TOKENS:]))
        call = json.dumps({"name": "read_file", "arguments": {"path": f"src/module_{key}.py"}})
        ending = self._encode(f"\n<tool_call>\n{call}\n</tool_call>")
        if ending[-1] not in exchange.prompt[:1000]:
            ending = []
        length = self._engine.options.reply_tokens - len(ending) - 1
        start = key % (len(self._code_ids) - length)
        return self._code_ids[start : start + length] + ending

    @web.middleware
    async def _time(self, request, handler):
        started, num_probes = time.perf_counter(), self._engine.num_probes
        if request.path.endswith("/generate"):
            self._last_request = await request.read()
            if self._burst and self._last_request == self._burst.request:
                return await self._burst.answer(request)
        response = await handler(request)
        if request.path.endswith("/generate") and response.status == 200 and self._engine.num_probes == num_probes:
            self._traffic.seconds.append(time.perf_counter() - started)
        return response

    async def _take_traffic(self, request):
        traffic, self._traffic = self._traffic, Traffic()
        return web.Response(body=msgspec.json.encode(traffic))

    async def _hold_burst(self, request):
        url, body = request.url.with_path(GENERATE), self._last_request
        async with new_session() as http, http.post(url, json=json.loads(body), raise_for_status=True) as first:
            self._burst = _Burst(body, await first.read(), first.headers)
        return web.Response()

    async def _release_burst(self, request):
        """Once `count` requests wait."""
        while self._burst.num_waiting < (await request.json())["count"]:
            await asyncio.sleep(0.05)
        self._burst.released.set()
        return web.Response()

    async def run(self):
        app = Routes(self._engine).app()
        app.middlewares.append(self._time)
        app.router.add_post("/traffic", self._take_traffic)
        app.router.add_post("/burst/hold", self._hold_burst)
        app.router.add_post("/burst/release", self._release_burst)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=8192).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Future()


class Engine:
    def __init__(self, model, url, http):
        self.model, self.url, self._http = model, url, http
        self.flags = ("--engine-url", url)

    async def post(self, path, body=None):
        async with self._http.post(self.url + path, json=body) as response:
            response.raise_for_status()
            return await response.read()

    async def configure(self, **options):
        await self.post("/fake/options", options)

    async def take_traffic(self):
        return msgspec.json.decode(await self.post("/traffic"), type=Traffic)

    async def num_held(self):
        async with self._http.get(self.url + "/fake/stats") as response:
            return (await response.json())["held"]


@asynccontextmanager
async def fake_engine(model, **options):
    with child([sys.executable, "-m", "benchmarks.engine", model]) as (url, _):
        async with new_session() as http:
            engine = Engine(model, url, http)
            await engine.configure(**options)
            yield engine


if __name__ == "__main__":
    raise_file_limit()
    uvloop.run(_Server(sys.argv[1]).run())
