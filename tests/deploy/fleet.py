"""Replicas behind the shipped HAProxy configuration.

Each fleet has a loopback address of its own, so that the files' fixed ports can stay as they are.
"""

import secrets
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import aiohttp

from tests.support.paths import ROOT, tool
from tests.support.service import Api, eventually, service

DEPLOY = ROOT / "deploy"
KEY = "operator-key"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def own_loopback():
    return "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))


def replica_of(rollout):
    return rollout.partition("_")[0]


async def answers(api, path):
    try:
        async with api.http.get(path) as response:
            return response.ok
    except aiohttp.ClientConnectionError:
        return False


class Fleet:
    def __init__(self, host, api, folder, stack):
        self.host, self.api = host, api
        self._folder, self._stack = folder, stack
        self._running = {}

    async def start(self, name, engine, **settings):
        """A replica in this process, at its address in node.cfg unless the settings give one. Returns its own `Api`."""
        settings = {"host": self.host, "port": settings.get("port") or self.port_of(name)} | settings
        self._running[name] = stack = await self._stack.enter_async_context(AsyncExitStack())
        api = await stack.enter_async_context(
            service(engine.url, self._folder / name, replica=name, api_key=KEY, **settings)
        )
        await self.until(name, "ready")
        return api

    async def stop(self, name):
        await self._running.pop(name).aclose()

    @staticmethod
    def port_of(name):
        return 8401 + int(name.removeprefix("r"))

    async def states(self):
        return {each["name"]: each["state"] for each in (await self.api.call("GET", "/replicas"))["replicas"]}

    async def until(self, name, state):
        async def reached():
            return (await self.states()).get(name) == state

        await eventually(reached, timeout=120)


@asynccontextmanager
async def front_door(folder, files=(DEPLOY / "haproxy/haproxy.cfg", DEPLOY / "haproxy/node.cfg"), **env):
    host = own_loopback()
    env |= {"REPLICA_HOST": host, "FRONT_DOOR": f"{host}:8400", "PROXY_METRICS": f"{host}:8399"}
    program = tool("haproxy")
    async with AsyncExitStack() as stack:
        proxy = stack.enter_context(running(program, *(part for file in files for part in ("-f", file)), env=env))
        api = await stack.enter_async_context(Api(f"http://{host}:8400", KEY))
        await eventually(lambda: proxy.poll() is not None or answers(api, "/healthz"))
        assert proxy.poll() is None, "HAProxy did not start"
        yield Fleet(host, api, folder, stack)
