"""A body gives the same result however it is sent, or else an error that names the cause."""

import base64
import gzip
import io
import json
import random
import zlib
from urllib.parse import quote

import pytest

from tests.support.media import image_part, noise_image, user
from tests.support.served import refused
from tests.support.service import service
from turnbridge.intake import without_half_pairs
from turnbridge.json_scan import STRUCTURE_WEIGHT, Body, count_values, long_strings

TEXT = json.dumps({"metadata": {"note": "🙂 " * 100_000}}, ensure_ascii=False)
BODY = TEXT.encode()
ZIPPED = gzip.compress(BODY)


async def create(api, data, encoding):
    return await api.call("POST", "/rollouts", data=data, headers={"Content-Encoding": encoding} if encoding else {})


async def test_every_encoding_reads_the_same(api):
    async def bytewise():
        for at in range(len(ZIPPED)):
            yield ZIPPED[at : at + 1]

    for data, encoding in [
        (BODY, "identity"),
        (ZIPPED, "GZIP"),
        (bytewise(), "x-gzip"),
        (gzip.compress(BODY[: 2**18]) + gzip.compress(b"") + gzip.compress(BODY[2**18 :]), "gzip"),
        (gzip.compress(TEXT.encode("utf-8-sig")), "gzip"),
        (zlib.compress(BODY), "deflate"),
        (zlib.compress(BODY, wbits=-15), "deflate"),
    ]:
        made = await create(api, data, encoding)
        assert (await api.tree(made["id"]))["metadata"] == json.loads(TEXT)["metadata"]


async def test_a_body_that_cannot_be_read_gets_its_cause(api):
    for data, encoding, cause in [
        (BODY, "gzip", "not valid gzip: incorrect header"),
        (ZIPPED[:-4], "gzip", "breaks off"),
        (ZIPPED[:-8] + bytes(8), "gzip", "incorrect data check"),
        (ZIPPED + b"more", "gzip", "not valid gzip"),
        (zlib.compress(BODY)[:-9], "deflate", "not valid deflate: it breaks off"),
        (ZIPPED, None, "needs Content-Encoding: gzip"),
        *((b"{}", name, f"{name}.* cannot be read") for name in ("br", "zstd", "gzip, gzip")),
        *((TEXT.encode(name), None, "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ]:
        with refused(400, "invalid_request", match=cause):
            await create(api, io.BytesIO(data), encoding)
    assert await api.metric("request_bytes_in_flight") == 0


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.6:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(5))]
        return rng.choice([items, {f'"{at}': item for at, item in enumerate(items)}, [0] * 3000])
    runs = (rng.choice('"\\,[{a\n🙂') * rng.choice([1, 2, 3, 2047, 4096, 9001]) for _ in range(rng.randrange(4)))
    return "".join(runs)


@pytest.mark.parametrize("seed", range(10))
def test_a_body_reads_the_same_however_it_came_in_pieces(seed):
    rng = random.Random(seed)
    pieces = [rng.randbytes(rng.choice([0, 1, 2, 9])) for _ in range(seed)]
    body, whole = Body(pieces), b"".join(pieces)
    for start in range(len(whole) + 3):
        for end in range(start, len(whole) + 3):
            assert body.span(start, end) == whole[start:end]
    assert (len(body), body.joined(), body.span(1, 5)) == (len(whole), whole, whole[1:5])


@pytest.mark.parametrize("seed", range(10))
def test_the_scan_agrees_with_a_decoder(seed):
    def strings_in(value):
        if isinstance(value, str):
            yield json.dumps(value, ensure_ascii=False)[1:-1].encode()
        elif not isinstance(value, int):
            for item in value.items() if isinstance(value, dict) else value:
                yield from strings_in(item)

    rng = random.Random(seed)
    for value in (random_value(rng) for _ in range(30)):
        data, strings = json.dumps(value, ensure_ascii=False).encode(), list(strings_in(value))
        total, inside = (sum(text.count(mark) for mark in b",[{") for text in (data, b"".join(strings)))
        assert count_values(data, 0, len(data)) == inside + STRUCTURE_WEIGHT * (total - inside)
        assert [data[start:end] for start, end in long_strings(data)] == [text for text in strings if len(text) > 4096]


@pytest.mark.parametrize("shift", range(24))
def test_half_pairs_are_mended_wherever_a_step_of_the_search_ends(shift):
    start = b" " * (2**18 - shift)
    assert without_half_pairs(start + rb"\ud83d\ude42\\ud83d\ude42") == start + rb"\ud83d\ude42\\ud83d\ufffd"


FILE = noise_image(0, (700, 700), "png")  # its base64 is read in two pieces
DATA = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{DATA}"
LOOKALIKE = URL[:5000]
CALL = {"type": "tool_use", "id": "c", "name": "f", "input": {"content": [{"image_url": LOOKALIKE}]}}
SCREEN = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": LOOKALIKE}}
HISTORIES = {
    "turns": {"parent": None, "messages": [user(LOOKALIKE, image_part(FILE))]},
    "v1/chat/completions": {"messages": [user(LOOKALIKE, {"type": "image_url", "image_url": URL})]},
    "v1/responses": {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": URL}]}]},
    "v1/messages": {
        "messages": [
            {
                "role": "user",
                "content": [DOCUMENT, {"type": "document", "source": {"type": "content", "content": [SCREEN]}}],
            },
            {"role": "assistant", "content": [CALL]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [SCREEN]}]},
        ],
        "max_tokens": 20,
    },
}


async def stored_messages(api, path, body):
    rollout = await api.create()
    await api.call("POST", f"/rollouts/{rollout}/{path}", data=io.BytesIO(body.encode()))
    return (await api.tree(rollout))["turns"][0]["messages"]


@pytest.mark.parametrize("path", HISTORIES)
async def test_media_does_not_count_as_text_and_text_that_looks_like_it_stays_text(start, engine, tmp_path, path):
    strict, body = await start(max_text_bytes=20_000), json.dumps(HISTORIES[path])
    async with service(engine.url, tmp_path / "plain") as plain:
        expected = await stored_messages(plain, path, body)
    for spelling in (
        DATA,
        DATA.replace("/", "\\/").replace("+", "\\u002B"),
        base64.encodebytes(FILE).decode().replace("\n", "\\r\\n"),
        quote(DATA, safe=""),
        base64.urlsafe_b64encode(FILE).decode().rstrip("="),
    ):
        assert await stored_messages(strict, path, body.replace(DATA, spelling)) == expected
    for spoiled in (DATA + "\\x", DATA + "🙂", f"{DATA[: 2**20 - 24]}==" + DATA):
        with refused(400, "invalid_media"):
            await stored_messages(strict, path, body.replace(DATA, spoiled))


async def test_a_history_goes_on_across_the_size_at_which_its_media_is_split_off(start):
    api = await start(max_text_bytes=30_000)
    rollout, history = await api.create(), []
    for step in range(6):
        history.append(user(image_part(noise_image(step, (50, 50), "png"))))
        reply = await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": history})
        history.append(reply["choices"][0]["message"])
    (sample,) = await api.samples(rollout)
    assert len({item["hash"] for item in sample["media"]}) == 6


async def test_too_much_text_is_a_full_context_in_a_prompt_and_too_large_elsewhere(start):
    api = await start(max_text_bytes=10_000)
    for messages in ([user("a" * 10_000)], [user("a" * 100)] * 100):
        with refused(400, "context_length_exceeded", match="max_text_bytes"):
            await api.turn(await api.create(), None, messages)
    with refused(413, "too_large", match="max_text_bytes"):
        await api.create(metadata={"image_url": URL[:10_000]})
