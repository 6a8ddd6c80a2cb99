"""The service under test, in this process or as its own, and a plain HTTP client for it."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import aiohttp
import numpy as np

from tests.support.paths import MODELS
from turnbridge.api.server import listening
from turnbridge.render import Renderer
from turnbridge.service import Service
from turnbridge.settings import Settings

QWEN = str(MODELS / "tiny-qwen3-vl-moe")
OMNI = str(MODELS / "tiny-qwen3-omni-moe")

load_renderer = lru_cache(4)(Renderer.load)  # one with a real vocabulary holds 200 MB


class Refused(Exception):
    """An error reply of the service."""

    def __init__(self, status, headers, body):
        super().__init__(f"{status} {body}")
        self.status, self.headers, self.body = status, headers, body
        error = body["error"]
        self.code, self.message, self.param = error.get("code"), error["message"], error.get("param")


class Api:
    """The native routes as JSON. An error reply raises `Refused`."""

    def __init__(self, url, key=None):
        self.url = url
        self.bridge = None
        self.http = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=300),
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    async def call(self, method, path, body=None, **options):
        async with self.http.request(method, path, json=body, **options) as response:
            if not response.ok:
                raise Refused(response.status, response.headers, await response.json())
            return None if response.status == 204 else await response.json()

    async def create(self, **options):
        return (await self.call("POST", "/rollouts", options))["id"]

    async def turn(self, rollout, parent, messages, *, headers=None, **sampling):
        """`parent` is a turn, its id or None. `messages` may be the text of one user message."""
        return await self.call("POST", f"/rollouts/{rollout}/turns", _body(parent, messages, sampling), headers=headers)

    async def events(self, rollout, parent, messages, *, headers=None, **sampling):
        """A streamed turn's events as (name, data). A keep-alive is (None, None)."""
        body = _body(parent, messages, sampling) | {"stream": True}
        async with self.http.post(f"/rollouts/{rollout}/turns", json=body, headers=headers) as response:
            if not response.ok:
                raise Refused(response.status, response.headers, await response.json())
            pending = b""
            async for received in response.content.iter_any():
                *events, pending = (pending + received).split(b"\n\n")
                for event in events:
                    fields = dict(line.decode().split(": ", 1) for line in event.split(b"\n"))
                    yield fields.get("event"), json.loads(fields.get("data", "null"))

    async def streamed_turn(self, *args, **kwargs):
        """Like `turn`, and holds the deltas to the stored turn."""
        *events, (name, turn) = [event async for event in self.events(*args, **kwargs) if event[0]]
        if name == "error":
            raise Refused(200, {}, turn)
        deltas, count = [data for _, data in events], turn["usage"]["completion_tokens"]
        for key in ("token_ids", "logprobs"):
            assert [value for delta in deltas for value in delta[key]] == turn[key][-count:]
        for key in ("content", "reasoning_content"):
            assert "".join(delta[key] for delta in deltas) == (turn["message"].get(key) or "")
        return turn

    async def samples(self, rollout, **query):
        return (await self.call("GET", f"/rollouts/{rollout}/samples", params=query))["samples"]

    async def tree(self, rollout):
        return await self.call("GET", f"/rollouts/{rollout}")

    async def finish(self, rollout, **body):
        return await self.call("POST", f"/rollouts/{rollout}/finish", body)

    async def delete(self, rollout):
        await self.call("DELETE", f"/rollouts/{rollout}")

    async def set_policy(self, version, **fields):
        return await self.call("PUT", "/policy", {"version": version} | fields)

    async def engine_states(self):
        return [engine["state"] for engine in (await self.call("GET", "/policy"))["engines"]]

    async def until_engines(self, *states):
        async def is_so():
            return await self.engine_states() == list(states)

        await eventually(is_so)

    async def metric(self, series):
        """The value of a series, written as in the exposition but without `turnbridge_`."""
        async with self.http.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"turnbridge_{series} "))

    async def is_ready(self):
        async with self.http.get("/readyz") as response:
            return response.ok


def _body(parent, messages, sampling):
    return {
        "parent": parent["id"] if isinstance(parent, dict) else parent,
        "messages": [{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
        "sampling": sampling,
    }


def routing_of(tokens):
    """The `routed_experts` of a JSON turn or sample, as an array."""
    rows = tokens["routed_experts"]
    return np.frombuffer(base64.b64decode(rows["data"]), rows["dtype"]).reshape(rows["shape"])


def memory_of(pid, field="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


async def eventually(condition, timeout=60):
    """Waits until an async or plain condition holds."""
    async with asyncio.timeout(timeout):
        while not (await value if asyncio.iscoroutine(value := condition()) else value):
            await asyncio.sleep(0.01)


@asynccontextmanager
async def service(engine_url, data_dir, model=QWEN, *, ready=True, **settings):
    """The service in this event loop, on a free loopback port. Yields an `Api`."""
    settings = Settings(**{"model": str(model), "engine_url": engine_url, "data_dir": data_dir, "port": 0} | settings)
    renderer = load_renderer(
        settings.model,
        profile=settings.profile,
        chat_template=settings.chat_template,
        trust_remote_code=settings.trust_remote_code,
    )
    bridge = Service(settings, renderer, settings.engine_url)
    try:
        async with listening(bridge) as server, Api(server.url, settings.api_key) as api:
            api.bridge = bridge
            if ready:
                await eventually(api.is_ready)
            yield api
    finally:
        await bridge.close()


class ServiceProcess:
    """`turnbridge serve ARGS`, with its log in a file. `url` is set once it listens."""

    def __init__(self, args, log_path, command=(sys.executable, "-m", "turnbridge"), env=None, **popen):
        self.log_path = log_path
        self.url = None
        with log_path.open("w") as log:
            self.popen = subprocess.Popen(
                [*map(str, command), "serve", *map(str, args)], stderr=log, env=os.environ | (env or {}), **popen
            )

    @property
    def log(self):
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1] if line.startswith("{")]

    def wait_until(self, path="/readyz", timeout=300):
        deadline = time.monotonic() + timeout
        while self.popen.poll() is None and time.monotonic() < deadline:
            self.url = self.url or next((line["url"] for line in self.log if line["event"] == "listening"), None)
            with suppress(OSError):
                if self.url:
                    urllib.request.urlopen(self.url + path, timeout=10).close()
                    return
            time.sleep(0.05)
        raise AssertionError(f"the service did not come up:\n{self.log_path.read_text()[-4000:]}")

    def stop(self):
        self.popen.terminate()
        try:
            return self.popen.wait(60)
        finally:
            self.popen.kill()


@contextmanager
def service_process(folder, model, *flags, wait_for="/readyz", **options):
    """Runs with its data in `folder/data` and on a free port, unless the flags say otherwise."""
    args = [model, "--data-dir", folder / "data", "--port", 0, *flags]
    process = ServiceProcess(args, folder / f"service-{time.monotonic_ns()}.log", **options)
    try:
        if wait_for:
            process.wait_until(wait_for)
        yield process
    finally:
        process.stop()


@asynccontextmanager
async def served_process(folder, engine_url, *flags, model=QWEN, key=None, **options):
    """`service_process` for an engine that runs in this event loop. Yields the process and an `Api`."""
    with service_process(folder, model, "--engine-url", engine_url, *flags, wait_for=None, **options) as process:
        await asyncio.to_thread(process.wait_until)
        async with Api(process.url, key) as api:
            yield process, api
