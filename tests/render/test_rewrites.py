"""The check and the shield, against a small model of what vLLM does to a prompt. tests/engine has the real thing."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.cases import IMAGE, chunk, echo, plan
from turnbridge.chat import Attachment
from turnbridge.engine import shield
from turnbridge.engine.protocol import ONE_TOKEN, EchoedPrompt, GenerateRequest, MediaMiss, MediaRange, write_request
from turnbridge.errors import EngineError, PrefixMismatch
from turnbridge.render.rewrites import Rewrites
from turnbridge.render.types import Placeholder, Tail
from turnbridge.turn.checks import check_prompt

# One letter for each token: a digit is that many newlines, [ a placeholder, * an embedding and ] an image's end.
IDS = {"0": 0, "1": 1, "2": 22, "3": 3, "4": 4, "[": 5, "]": 6, "*": IMAGE, "a": 122, "b": 221}
GEMMA = Rewrites(22, ((1, 22, 3), (22, 1, 3), (22, 22, 4)))
ITEM = Attachment("image", "hash")


def ids(letters):
    return [IDS[letter] for letter in letters]


def as_vllm(letters):
    """The expanded letters, and the ranges."""
    text = letters.replace("[", "2[**]2").replace("12", "3").replace("21", "3").replace("22", "4")
    is_embed = [False, False, True, True, False, False]
    return text, [MediaRange(found.start() - 1, 6, is_embed) for found in re.finditer(r"\[", text)]


def checked(letters, text, ranges):
    slots = [at for at, letter in enumerate(letters) if letter == "["]
    content = [(at, at + 1) for at, letter in enumerate(letters) if letter in "[b"]
    tail = Tail(ids(letters), content, [Placeholder(ITEM, at, 1) for at in slots], rewrites=GEMMA)
    ranges = [MediaRange(span.offset + 2, span.length, span.is_embed) for span in ranges]
    return check_prompt(plan(tail=tail), echo([10, 11, *ids(text)], image=ranges), [])


tails = st.lists(st.sampled_from(["[", "[", "a", "b", "a1[", "a2[", "a3[", "[2a", "a1b"]), min_size=1, max_size=6)


@given(tails.map("".join))
def test_merged_padding_passes_the_check_in_disjoint_ranges(letters):
    text, ranges = as_vllm(letters)
    tail = checked(letters, text, ranges)
    assert tail.token_ids == ids(text)
    places = [at - 2 for item in tail.media for at in range(item.offset, item.offset + item.length)]
    assert places == sorted({at for span in ranges for at in range(span.offset, span.offset + span.length)})
    assert [
        at for at, is_embed in zip(places, b"".join(item.embedded for item in tail.media), strict=True) if is_embed
    ] == [at for at, letter in enumerate(text) if letter == "*"]
    content = {at - 2 for start, end in tail.content for at in range(start, end)}
    assert content == {*places, *(at for at, letter in enumerate(text) if letter == "b")}


@given(tails.map("".join), st.data())
def test_any_other_newline_fails_the_check(letters, data):
    text, ranges = as_vllm(letters := "a1[" + letters)
    at = data.draw(st.sampled_from([at for at, letter in enumerate(text) if letter in "1234"]))
    other = data.draw(st.sampled_from(sorted({*"1234"} - {text[at]})))
    with pytest.raises(PrefixMismatch):
        checked(letters, text[:at] + other + text[at + 1 :], ranges)


def request(history, tail, rewrites=GEMMA):
    return GenerateRequest(
        history=b"".join(b"%d," % id for id in ids(history)),
        token_ids=ids(tail),
        media=[ITEM] * (history + tail).count("["),
        placeholder_ids=frozenset(ids("[*")),
        rewrites=rewrites,
        sampling=ONE_TOKEN,
    )


def engine(hashes, finish_reason="length"):
    async def call(first, files):
        text, ranges = as_vllm("".join(next(key for key in IDS if IDS[key] == id) for id in first.token_ids))
        yield chunk(EchoedPrompt(ids(text), False, {"image": ranges}, hashes), [9], finish_reason)

    return call


replies = st.text("01122234ab", max_size=8)


@given(replies, replies, replies)
async def test_sampled_tokens_reach_the_engine_as_they_were(first, second, resumed):
    asked = request(f"a{first}a1[[a{second}", f"a[a{resumed}")
    assert GEMMA.would_change(asked.history, asked.token_ids) == bool(
        re.search("12|21|22", f"{first}a{second}a{resumed}")
    )
    sent = await shield.expanded(asked, GEMMA, [], engine({"image": ["x"] * 3}))
    body = json.loads(write_request(sent, {}, {}))
    assert body["token_ids"] == ids(f"a{first}a3[**]4[**]2a{second}a2[**]2a{resumed}")
    spans = body["features"]["mm_placeholders"]["image"]
    assert [span["length"] for span in spans] == [6, 5, 6] and "content_parts" not in body


async def test_an_engine_that_cannot_be_shielded_or_is_pausing():
    with pytest.raises(EngineError, match="too old"):
        await shield.expanded(request("22", "a["), GEMMA, [], engine(None))
    aborted = await shield.expanded(request("22", "a["), GEMMA, [], engine(None, "abort"))
    assert (aborted.finish_reason, aborted.token_ids, aborted.prompt) == ("abort", [], None)


async def test_features_never_go_to_an_engine_that_keeps_no_media():
    def forgetful(first, files):
        if not files:
            raise MediaMiss
        return engine({"image": ["x"]})(first, files)

    assert (await shield.expanded(request("22", "a["), GEMMA, ["file"], engine({"image": ["x"]}))).features
    with pytest.raises(EngineError, match="--mm-processor-cache-gb"):
        await shield.expanded(request("22", "a["), GEMMA, ["file"], forgetful)


def test_a_placeholder_that_is_plain_text_is_spelled_only_when_it_is_sent():
    rewrites = Rewrites(spellings={22: (3, 4)})
    body = json.loads(write_request(request("2a2b", "2[2", rewrites), {}, {}))
    assert body["token_ids"] == ids("34a34b34[34")
    assert [rewrites.would_change(b"1,3,", ids(tail)) for tail in ("4", "2", "a4")] == [True, False, False]
