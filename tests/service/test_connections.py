"""Sockets as a resource: too many callers, callers that do nothing, and readers that stop."""

import asyncio
import resource
import socket
import struct
from collections import Counter
from contextlib import ExitStack, asynccontextmanager

import msgspec
import pytest
from yarl import URL

from tests.support.fake_engine import Routing
from tests.support.media import image_part, noise_image, user
from tests.support.service import Api, Refused, eventually, served_process, service
from turnbridge.errors import StartupError

LIMIT = 256


@pytest.fixture
async def cramped(engine, tmp_path):
    def set_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))

    async with served_process(tmp_path, engine.url, preexec_fn=set_limit) as served:
        yield served


async def test_admission_follows_the_limit_on_descriptors(cramped, engine):
    process, api = cramped
    (warning,) = (line for line in process.log if line["event"] == "too few descriptors")
    room = warning["max_requests"]
    assert warning["limit"] == LIMIT and LIMIT / 4 < room < LIMIT / 2
    rollout, statuses = await api.create(), Counter()

    async def call():
        try:
            await crowd.turn(rollout, None, "Hi")
            statuses[200] += 1
        except Refused as error:
            statuses[error.status] += 1

    engine.hold()
    async with Api(api.url) as crowd:
        calls = asyncio.gather(*(call() for _ in range(2 * LIMIT)))
        await eventually(lambda: statuses.total() == 2 * LIMIT - room or calls.done())
        engine.release()
        await calls
    assert statuses == {200: room, 429: 2 * LIMIT - room}

    url = URL(api.url)
    for _ in range(2 * LIMIT):  # callers that are gone before they are accepted
        with socket.create_connection((url.host, url.port)) as gone:
            gone.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with ExitStack() as stack:  # connections that never finish a request make way
        for number in range(LIMIT):
            stack.enter_context(socket.create_connection((url.host, url.port))).send(b"GET /heal" * (number % 2))
        async with Api(api.url) as newcomer:
            await newcomer.turn(rollout, None, "Hi")


async def test_a_host_can_be_a_name_and_a_port_in_use_stops_the_start(start, engine, tmp_path):
    port = URL((await start(host="localhost")).url).port
    with pytest.raises(StartupError, match=f"cannot listen on localhost:{port}: .*in use"):
        async with service(engine.url, tmp_path / "other", host="localhost", port=port):
            pass


@asynccontextmanager
async def unread(api, method, path, body=None):
    """A request whose reply is far larger than the sockets' buffers, and is not read unless the test does."""
    url, data = URL(api.url), msgspec.json.encode(body) if body else b""
    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        caller.connect((url.host, url.port))
        caller.sendall(f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        caller.sendall(data)
        caller.settimeout(60)
        await asyncio.to_thread(caller.recv, 1)
        yield caller


@pytest.fixture
def large_turn(engine):
    engine.options.routing = Routing(48, 8, 128)
    return {"parent": None, "messages": [user("a " * 25_000)]}


@pytest.mark.parametrize("reply", ["whole", "stream", "export", "bulk"])
async def test_a_reader_that_stalls_is_hung_up_on(large_turn, start, reply):
    api = await start(send_timeout=0.1)
    rollout = await api.create()
    request = ("POST", f"/rollouts/{rollout}/turns", large_turn | {"stream": reply == "stream"})
    if reply in ("export", "bulk"):
        await api.turn(rollout, None, [user(image_part(noise_image(0, (1600, 1600), "bmp")))])
        request = ("GET", f"/rollouts/{rollout}" * (reply == "export") + "/samples?media=inline")
    async with unread(api, *request):

        async def is_freed():
            return await api.metric("requests_in_flight") == 0

        await eventually(is_freed)
    assert [turn["delivered"] for turn in (await api.tree(rollout))["turns"]] == [request[0] == "GET"]


async def test_stalled_readers_and_senders_do_not_hold_up_sigterm(large_turn, engine, tmp_path):
    async with served_process(tmp_path, engine.url, "--send-timeout", 600, "--body-timeout", 600) as (process, api):
        rollout, url = await api.create(), URL(api.url)
        await api.call("POST", f"/rollouts/{rollout}/turns", large_turn)
        with socket.create_connection((url.host, url.port)) as sender:
            sender.sendall(b"POST /rollouts HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            async with (
                unread(api, "GET", f"/rollouts/{rollout}/samples"),
                unread(api, "POST", f"/rollouts/{rollout}/turns", large_turn),
            ):
                process.popen.terminate()
                assert await asyncio.to_thread(process.popen.wait, 60) == 0
            assert b" 503 " in sender.recv(100)
    assert [line["event"] for line in process.log].count("reader stalled") == 2
