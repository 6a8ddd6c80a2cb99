"""turnbridge and its peers behind one interface: open rollouts, and say what they hold."""

import hashlib
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.processes import Invalid, Meter, child, new_session
from tests.support.paths import CACHE
from tests.support.real_engine import START_TIMEOUT
from tests.support.service import service_process

SAMPLING = {"temperature": 1.0, "max_tokens": 4096}
MSGPACK = {"Accept": "application/msgpack"}
_PEERS = Path(__file__).parent / "peers"
# The peers need nothing but the model's folder and the engine.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Rollout(msgspec.Struct, frozen=True):
    id: str
    base_url: str
    api_key: str


class Digest(msgspec.Struct, frozen=True):
    """A sample's arrays, as SHA-256."""

    num_tokens: int
    token_ids: str
    logprobs: str
    routing: str | None


class Held(msgspec.Struct, frozen=True):
    num_turns: int
    samples: list[Digest]


class Server:
    def __init__(self, url, pid, http):
        self.url, self.meter, self._http = url, Meter(pid), http

    async def send(self, method, url, body=None, headers=None):
        """The whole body of a successful reply. `body` is JSON, or its bytes."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        url = self.url + url if url.startswith("/") else url
        async with self._http.request(method, url, data=data, headers=headers) as response:
            received = await response.read()
        if not response.ok:
            raise Invalid(f"{method} {url} gave {response.status}: {received[:500]}")
        return received

    async def call(self, method, url, body=None, type=dict):
        return msgspec.json.decode(await self.send(method, url, body), type=type)

    async def settle(self):
        """Gives back what memory the server would give back by itself."""


class Turnbridge(Server):
    def __init__(self, url, pid, http, folder, start_seconds):
        super().__init__(url, pid, http)
        self._folder, self.start_seconds = folder, start_seconds

    async def open_one(self, **options):
        return await self.call("POST", "/rollouts", {"sampling": SAMPLING} | options, Rollout)

    async def open(self, count, tools):
        return [await self.open_one(tools=tools) for _ in range(count)]

    async def export(self, rollout, query="", headers=MSGPACK):
        return await self.send("GET", f"/rollouts/{rollout.id}/samples?{query}", headers=headers)

    async def held(self, rollout):
        tree = await self.call("GET", f"/rollouts/{rollout.id}")
        samples = msgspec.msgpack.decode(await self.export(rollout))["samples"]
        return Held(tree["num_turns"], [*map(_digest, samples)])

    def stored_bytes(self):
        return sum(file.stat().st_size for file in (self._folder / "data").rglob("*") if file.is_file())


def _digest(sample):
    token_ids, logprobs = (
        np.frombuffer(sample[key]["data"], sample[key]["dtype"]) for key in ("token_ids", "logprobs")
    )
    arrays, routing = (token_ids.astype(np.int32), logprobs.astype(np.float32)), sample.get("routed_experts")
    hashes = (hashlib.sha256(array).hexdigest() for array in arrays)
    return Digest(len(token_ids), *hashes, routing and hashlib.sha256(routing["data"]).hexdigest())


class Peer(Server):
    async def open(self, count, tools):
        """In one call, since the peer's users open rollouts without HTTP. Its tools come with each request."""
        opened = await self.call("POST", "/rollouts", {"count": count, "sampling": SAMPLING})
        return [Rollout(key, opened["base_url"], key) for key in opened["keys"]]

    async def held(self, rollout):
        return await self.call("GET", f"/rollout?key={rollout.id}", type=Held)


class Verifiers(Peer):
    async def settle(self):
        """The `malloc_trim` that the peer's own rollout loop makes now and then."""
        await self.send("POST", "/trim")


@contextmanager
def data_folder():
    """In the cache folder, because /tmp is often memory and writes would be too cheap there."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=CACHE) as folder:
        yield Path(folder)


@asynccontextmanager
async def turnbridge_in(folder, engine):
    """`engine` has the `model`, and the `flags` that lead turnbridge to it."""
    started = time.perf_counter()
    with service_process(folder, engine.model, *engine.flags, wait_for=None) as process:
        process.wait_until(timeout=START_TIMEOUT)
        async with new_session() as http:
            yield Turnbridge(process.url, process.popen.pid, http, folder, time.perf_counter() - started)


@asynccontextmanager
async def turnbridge(engine):
    with data_folder() as folder:
        async with turnbridge_in(folder, engine) as server:
            yield server


@asynccontextmanager
async def peer(name, engine):
    """`name` is a folder of benchmarks/peers."""
    with child([_peer_python(name), _PEERS / name / "server.py", engine.model, engine.url], _OFFLINE) as (url, pid):
        async with new_session() as http:
            yield (Verifiers if name == "verifiers" else Peer)(url, pid, http)


def _peer_python(name):
    """The peer's own environment, installed on first use and whenever its pins change."""
    folder, pins = CACHE / "peers" / name, _PEERS / name / "pins.txt"
    python, installed = folder / "bin/python", folder / "installed.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == pins.read_text()):
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "sync", "--compile-bytecode", "--python", python, pins], check=True)
        installed.write_text(pins.read_text())
    return python
