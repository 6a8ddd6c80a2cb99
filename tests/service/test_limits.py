"""Input past a limit is refused by the limit's name."""

import asyncio
import gc
import gzip
import io
import json
import resource
import struct
import zlib
from contextlib import suppress

import pytest

from tests.support.fake_engine import Drop, Status
from tests.support.media import image, image_part, user
from tests.support.served import refused
from tests.support.service import Refused, eventually, memory_of, served_process
from turnbridge.turn.plan import TurnRequest


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def huge_png(side):
    """A valid one-bit PNG of a few kilobytes."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), zlib.compress(bytes((side // 8 + 1) * side))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("setting", "value", "messages"),
    [
        ("max_body_bytes", 1000, [user("x" * 1000)]),
        ("max_messages", 2, [user("Hi")] * 3),
        ("max_media", 2, [user(*[image_part(image())] * 3)]),
        ("max_media_bytes", 50, [user(image_part(image()))]),
        ("max_image_pixels", 64 * 64 - 1, [user(image_part(image()))]),
        ("max_json_values", 100, [user(*"x" * 60)]),
        ("max_json_values", 300, [user("Hi"), calling(json.dumps([0] * 100)), user("Hi")]),
        ("max_json_depth", 16, [user("Hi"), calling({"a": nested(16)}), user("Hi")]),
        ("max_json_depth", 16, [user("Hi"), calling("[" * 5000 + "]" * 5000), user("Hi")]),
    ],
)
async def test_a_limit_is_named(start, engine, setting, value, messages):
    api = await start(**{setting: value})
    rollout = await api.create()
    with refused(413, "too_large", match=setting):
        await api.turn(rollout, None, messages)
    await api.turn(rollout, None, "Hi")


async def test_media_is_counted_over_the_branch(start):
    api = await start(max_media=2)
    rollout = await api.create()
    first = await api.turn(rollout, None, [user(*[image_part(image())] * 2)])
    with refused(413, "too_large", match="max_media"):
        await api.turn(rollout, first, [user(image_part(image()))])


async def test_bodies_as_they_come(start):
    api = await start(max_body_bytes=100_000)
    zipped = {"Content-Encoding": "gzip"}
    await api.call("POST", "/rollouts", data=gzip.compress(b'{"group": "g"}'), headers=zipped)
    await api.call("POST", "/rollouts", data=b'\xef\xbb\xbf{"group": "g"}\r\n')
    with refused(413, "too_large", match="max_body_bytes"):
        await api.call("POST", "/rollouts", data=gzip.compress(b" " * 50_000_000), headers=zipped)
    with refused(413, "too_large", match="max_json_depth"):
        await api.call("POST", "/rollouts", data=b'{"metadata": {"a": ' + b"[" * 50_000)
    for body in (b"{", b'{"group": "\xff"}'):
        with refused(400, "invalid_request"):
            await api.call("POST", "/rollouts", data=body)


@pytest.mark.parametrize("half", [rb"\ud83d", rb"\uDE42", b"\xed\xa0\xbd"])
async def test_half_a_surrogate_pair_is_a_replacement_character(api, half):
    made = await api.call("POST", "/rollouts", data=rb'{"group": "\ud83d\ude42%s\\ud83d"}' % half)
    assert (await api.tree(made["id"]))["group"] == "🙂\ufffd\\ud83d"
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    await api.turn(made["id"], None, [user("Hi"), {"role": "assistant", "tool_calls": [call]}, user("And?")])
    (turn,) = (await api.tree(made["id"]))["turns"]
    assert json.loads(turn["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"a": "\ufffd"}


async def stalled_upload(api, path, length, key="", sent=b""):
    """Sends the headers of a request, and only the start of its body."""
    reader, writer = await asyncio.open_connection(*api.url.removeprefix("http://").split(":"))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\nContent-Length: {length}\r\n\r\n"
    writer.write(head.encode() + sent)
    return reader, writer


async def until_bytes_in_flight(api, count):
    async def reached():
        return await api.metric("request_bytes_in_flight") == count

    await eventually(reached)


async def until_in_flight(api, count):
    async def reached():
        return await api.metric("requests_in_flight") == count

    await eventually(reached)


async def test_a_full_service_answers_429_before_reading_the_body(start):
    api = await start(max_requests=1)
    _, first = await stalled_upload(api, "/rollouts", 900)
    await until_in_flight(api, 1)
    reader, second = await stalled_upload(api, "/rollouts", 900)
    head = await reader.readuntil(b"\r\n\r\n")
    assert b" 429 " in head and b"Retry-After: 1" in head
    assert await api.is_ready()
    first.close()
    second.close()
    await until_in_flight(api, 0)
    assert await api.metric("request_bytes_in_flight") == 0
    await api.create()


async def test_a_declared_length_holds_no_bytes(api):
    uploads = [await stalled_upload(api, "/rollouts", 2**28, sent=b"{") for _ in range(9)]
    await until_bytes_in_flight(api, 9)
    await api.turn(await api.create(), None, "Hi")
    for _, writer in uploads:
        writer.close()


async def test_stalled_uploads_make_way_the_largest_first(start):
    api = await start(max_bytes_in_flight=1000)
    (dropped, first), (kept, second) = [await stalled_upload(api, "/rollouts", 602, sent=b" " * n) for n in (600, 399)]
    await until_bytes_in_flight(api, 999)

    async def is_admitted():
        with suppress(Refused):
            return await api.create()

    await eventually(is_admitted)
    reply = await dropped.readuntil(b"}}")
    assert b" 429 " in reply and b"had stalled" in reply
    second.write(b" " * 201 + b"{}")
    assert b" 201 " in await kept.readline()
    await until_bytes_in_flight(api, 0)
    first.close()
    second.close()


async def test_of_uploads_that_do_not_all_fit_one_always_ends(start):
    api = await start(max_bytes_in_flight=1000)
    uploads = [await stalled_upload(api, "/rollouts", 900, sent=b" " * 250) for _ in range(4)]
    await until_bytes_in_flight(api, 1000)
    statuses = []
    for reader, writer in uploads:
        writer.write(b" " * 648 + b"{}")
        statuses.append(int((await reader.readline()).split()[1]))
        writer.close()
    assert set(statuses) == {429, 201}


async def test_a_rollouts_text_counts_as_the_memory_that_it_takes(start, engine):
    api = await start(api_key="operator", max_body_bytes=5000, max_bytes_in_flight=20_000)
    made = await api.call("POST", "/rollouts")
    body = {"model": "any", "messages": [user("word " * 400)]}

    def ask(key):
        return api.call("POST", f"/rollouts/{made['id']}/v1/chat/completions", body, headers={"Authorization": key})

    engine.hold()
    alone = asyncio.create_task(ask(f"Bearer {made['api_key']}"))
    await engine.until_held(1)
    with refused(429, "overloaded", match="max_bytes_in_flight"):
        await ask(f"Bearer {made['api_key']}")
    engine.release()
    await asyncio.gather(alone, ask("Bearer operator"))
    await ask(f"Bearer {made['api_key']}")


async def test_a_rollouts_parallel_requests_count_by_their_values_until_they_end(start, engine):
    api = await start(api_key="operator", max_body_bytes="1MB", max_bytes_in_flight="4MB")
    made = await api.call("POST", "/rollouts")
    body = {"messages": [user("Hi")], "chat_template_kwargs": {"unused": [[]] * 500}}

    def ask():
        headers = {"Authorization": f"Bearer {made['api_key']}"}
        return api.call("POST", f"/rollouts/{made['id']}/v1/chat/completions", body, headers=headers)

    engine.hold()
    calls = []
    for count in (1, 2, 3):
        calls.append(asyncio.create_task(ask()))
        await engine.until_held(count)
    with refused(429, "overloaded", match="max_bytes_in_flight"):
        await ask()
    calls.pop().cancel()
    await until_in_flight(api, 2)
    calls.append(asyncio.create_task(ask()))
    await until_in_flight(api, 3)
    engine.release()
    await asyncio.gather(*calls)


async def test_one_rollouts_key_cannot_fill_the_service(start):
    api = await start(api_key="operator", max_requests=4)
    made = await api.call("POST", "/rollouts")
    path = f"/rollouts/{made['id']}/v1/chat/completions"
    _, first = await stalled_upload(api, path, 10, made["api_key"])
    await until_in_flight(api, 1)
    reader, second = await stalled_upload(api, path, 10, made["api_key"])
    assert b" 429 " in await reader.readline()
    await api.turn(made["id"], None, "Hi")
    first.close()
    second.close()


@pytest.mark.parametrize("is_sandboxed", [False, True])
async def test_keyed_turns_whose_callers_left_are_bounded_too(start, engine, is_sandboxed):
    api = await start(api_key="operator", max_requests=8, max_bytes_in_flight=8000, max_body_bytes=1000)
    made = await api.call("POST", "/rollouts")

    def ask(key):
        headers = {"Idempotency-Key": key, "Authorization": f"Bearer {made['api_key'] if is_sandboxed else 'operator'}"}
        body = {"model": "any", "messages": [user("Hi")]}
        return api.call("POST", f"/rollouts/{made['id']}/v1/chat/completions", body, headers=headers)

    engine.hold()
    for number in range(2 if is_sandboxed else 8):
        running = asyncio.create_task(ask(str(number)))
        await engine.until_held(number + 1)
        running.cancel()
        await until_in_flight(api, 0)
    with refused(429, "overloaded"):
        await ask("one more")
    engine.release()

    async def is_freed():
        return await api.metric("request_bytes_in_flight") == 0

    await eventually(is_freed)
    await ask("one more")


async def test_a_body_that_never_arrives_frees_its_place(start):
    reader, writer = await stalled_upload(await start(body_timeout=0.1), "/rollouts", 900)
    assert b"body_timeout" in await reader.readuntil(b"}}")
    writer.close()


async def test_bombs_are_refused_under_a_memory_cap(engine, tmp_path):
    engine.options.max_model_len = 8192
    async with served_process(tmp_path, engine.url) as (process, api):
        rollout = await api.create()
        await api.turn(rollout, None, "warm up " * 3000)
        cap = memory_of(process.popen.pid, "VmData") + 200 * 2**20
        resource.prlimit(process.popen.pid, resource.RLIMIT_DATA, (cap, cap))

        with refused(413, "too_large", "messages[0].content[0]", "max_image_pixels"):
            await api.turn(rollout, None, [user(image_part(huge_png(10_000)))])
        for text in ("some words ", "a", " ", "中"):
            body = {"parent": None, "messages": [user(text * (16_000_000 // len(text.encode())))]}
            with refused(400, "context_length_exceeded"):
                data = io.BytesIO(json.dumps(body, ensure_ascii=False).encode())
                await api.call("POST", f"/rollouts/{rollout}/turns", data=data)
        with refused(400, "context_length_exceeded", match="max_text_bytes"):
            data = b'{"parent": null, "messages": [{"role": "user", "content": "%s\\ud83d\\ude42"}]}' % (b"a" * 10**8)
            await api.call("POST", f"/rollouts/{rollout}/turns", data=io.BytesIO(data))
        with refused(413, "too_large", match="max_json_values"):
            await api.call("POST", "/rollouts", data=io.BytesIO(b'{"tools": [' + b"{}," * 5_000_000 + b"{}]}"))
        await api.turn(rollout, None, "Still here")


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
async def test_a_refused_turn_is_freed_without_waiting_for_the_cycle_collector(start, engine, how):
    api = await start(pause_timeout=0, engine_retry_timeout=0)
    rollout = await api.create()
    gc.collect()
    gc.disable()
    try:
        engine.fail(Status(400), *[Status(500)] * 3, Status(503), Drop())
        for text in ["word " * 100_000, *["Hi"] * 4]:
            with pytest.raises(Refused):
                await getattr(api, how)(rollout, None, text)
        await eventually(lambda: not any(type(item) is TurnRequest for item in gc.get_objects()), timeout=20)
    finally:
        gc.enable()
