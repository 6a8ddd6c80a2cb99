"""What the service assumes of vLLM's token route, held against the fake engine and the real one alike."""

import asyncio
import json
import time

import numpy as np
import pytest
from yarl import URL

from tests.engine.vllm_client import END_OF_TEXT, GENERATE, IM_END, IMAGE_PAD, TEXT, Vllm, forcing
from tests.support.real_engine import MAX_MODEL_LEN
from tests.support.service import eventually

ONE, TWO, THREE = 603, 1378, 2326  # "one", " two", " three"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def test_models_and_tokenize(vl):
    (card,) = json.loads(await vl.get("/v1/models"))["data"]
    assert (card["parent"], card["max_model_len"]) == (None, MAX_MODEL_LEN)
    assert (await vl.generate(TEXT, model=card["id"])).status == 200
    assert (await vl.generate(TEXT, model="other")).refused(404, "The model `other` does not exist")
    tokenized = await vl.post("/tokenize", {"prompt": "one two three<|im_end|>", "add_special_tokens": False})
    assert tokenized.body["tokens"] == [ONE, TWO, THREE, IM_END]


async def test_top_logprobs_list_the_token_itself_and_the_best(vl):
    reply = await vl.generate(TEXT, max_tokens=3, logprobs=2, prompt_logprobs=2)
    for entry in reply.choices[0]["logprobs"]["content"]:
        assert entry["top_logprobs"][0]["token_id"] == entry["token_id"]
        assert {top["rank"] for top in entry["top_logprobs"]} == {1, 2, entry["rank"]}
    for token, scores in zip(TEXT[1:], reply.body["prompt_logprobs"][1:], strict=True):
        assert {score["rank"] for score in scores.values()} == {1, 2, scores[str(token)]["rank"]}


@both_ways
async def test_reply(vl, stream):
    reply = await vl.generate(TEXT, max_tokens=3, stream=stream)
    assert '"prompt_token_ids":[872,198,9707,1879]' in reply.text
    assert reply.body.get("mm_placeholders") is None
    assert (len(reply.token_ids), reply.ending) == (3, ("length", None))
    entries = [entry for choice in reply.choices for entry in choice["logprobs"]["content"]]
    assert [entry["token_id"] for entry in entries] == reply.token_ids
    assert all(-100 < logprob < 0 for logprob in reply.logprobs)
    assert reply.choices[-1]["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]
    assert (reply.rows.shape, reply.rows.dtype) == ((len(TEXT) + 2, 3, 2), np.uint8)


async def test_a_stream_has_the_prompt_first_and_routing_last(vl):
    body = vl.request(TEXT, max_tokens=20, stream=True) | {"stream_options": {"include_usage": True}}
    reply = await vl.post(GENERATE, body)
    assert not any("prompt_token_ids" in event for event in reply.events[1:])
    assert not any(choice["routed_experts"] or choice["weight_versions"] for choice in reply.choices[:-1])
    assert reply.events[-1]["choices"] == []
    assert reply.events[-1]["usage"].items() >= {"prompt_tokens": 4, "completion_tokens": 20}.items()


async def test_routing_starts_where_asked_and_stitches(vl):
    first = await vl.generate(TEXT, max_tokens=3)
    prompt, held = first.prompt + first.token_ids + TEXT, len(first.rows)
    whole = await vl.generate(prompt, max_tokens=1)
    rest = await vl.generate(prompt, max_tokens=1, routed_experts_prompt_start=held)
    assert np.array_equal(np.concatenate([first.rows, rest.rows]), whole.rows)
    assert len((await vl.generate(TEXT, routed_experts_prompt_start=4)).rows) == 1
    assert (await vl.generate(TEXT, routed_experts_prompt_start=5)).refused(400, "between 0 and the prompt length (4)")


async def test_processed_logprobs_are_zero_for_top_k_1_but_not_for_greedy(vl):
    assert (await vl.generate(TEXT, top_k=1, max_tokens=1)).logprobs == [0]
    assert (await vl.generate(TEXT, temperature=0, max_tokens=1)).logprobs[0] < 0


async def test_prompt_logprobs_repeat_the_sampled_ones(vl):
    first = await vl.generate(TEXT, max_tokens=3)
    token_ids = first.prompt + first.token_ids
    nothing, *entries = (await vl.generate(token_ids, max_tokens=1, prompt_logprobs=0)).body["prompt_logprobs"]
    logprobs = [entry[str(token)]["logprob"] for entry, token in zip(entries, token_ids[1:], strict=True)]
    assert nothing is None
    assert logprobs[-3:] == pytest.approx(first.logprobs, abs=1e-3)


@both_ways
@pytest.mark.parametrize(
    ("params", "num_tokens", "ending"),
    [
        ({}, 4, ("stop", None)),
        ({"max_tokens": 4}, 4, ("stop", None)),
        ({"max_tokens": 3}, 3, ("length", None)),
        ({"stop": ["e tw"]}, 2, ("stop", "e tw")),
        ({"stop": ["two", " t"]}, 2, ("stop", " t")),
        ({"stop": ["two"], "max_tokens": 2}, 2, ("stop", "two")),
        ({"stop": ["one", "three"], "min_tokens": 1}, 3, ("stop", "three")),
    ],
)
async def test_stop_rules_keep_the_ids_whole(vl, stream, params, num_tokens, ending):
    token_ids = [ONE, TWO, THREE, IM_END]
    reply = await vl.generate(TEXT, stream=stream, **forcing(token_ids), **{"max_tokens": 9} | params)
    assert (reply.token_ids, reply.ending) == (token_ids[:num_tokens], ending)


@pytest.mark.parametrize(("token", "params"), [(END_OF_TEXT, {}), (TWO, {"stop_token_ids": [TWO]})])
async def test_other_stop_tokens_are_named_and_wait_for_min_tokens(vl, token, params):
    reply = await vl.generate(TEXT, logit_bias={token: 100}, min_tokens=2, max_tokens=9, ignore_eos=False, **params)
    assert (reply.token_ids.index(token), reply.ending) == (2, ("stop", token))


async def test_a_stop_string_across_two_requests_is_missed(vl):
    reply = await vl.generate([*TEXT, ONE], stop=["one two"], max_tokens=9, **forcing([TWO, IM_END]))
    assert reply.ending == ("stop", None)


async def test_too_many_stop_strings_are_refused_with_the_limit(vl):
    stops = [f"<{number}>" for number in range(1025)]
    assert (await vl.generate(TEXT, stop=stops[:-1])).status == 200
    assert (await vl.generate(TEXT, stop=stops)).refused(400, "Too many stop strings: 1025. The max number is 1024")


async def test_bad_words_ban_a_placeholder(vl):
    assert (await vl.generate(TEXT, logit_bias={IMAGE_PAD: 100})).token_ids == [IMAGE_PAD] * 2
    assert (
        IMAGE_PAD not in (await vl.generate(TEXT, logit_bias={IMAGE_PAD: 100}, bad_words=["<|image_pad|>"])).token_ids
    )


async def test_ids_above_the_tokenizers_size_can_be_sampled_and_sent_back(vl):
    assert (await vl.generate(TEXT, logit_bias={151900: 100}, stop=["x"])).token_ids == [151900] * 2
    assert (await vl.generate([*TEXT, 151900])).status == 200
    assert (await vl.generate([*TEXT, 151936])).refused(400, "out of vocabulary")


async def test_unknown_keys_are_ignored_and_bad_values_refused(vl):
    assert (await vl.generate(TEXT, temprature=-1)).status == 200
    assert (await vl.generate(TEXT, temperature=-1)).refused(400, "temperature must be non-negative")
    assert (await vl.generate(TEXT, max_tokens=0)).refused(400, "max_tokens must be at least 1")
    assert (await vl.generate(TEXT, max_tokens=2, min_tokens=3)).refused(400, "min_tokens must be less than")


@pytest.mark.parametrize("max_tokens", [None, 100])
async def test_a_reply_ends_with_the_context(vl, max_tokens):
    reply = await vl.generate([ONE] * (MAX_MODEL_LEN - 3), max_tokens=max_tokens)
    assert (len(reply.token_ids), reply.ending) == (3, ("length", None))


@pytest.mark.parametrize(("stream", "status"), [(False, 400), (True, 200)])
async def test_a_prompt_that_fills_the_context_is_refused_even_inside_a_200(vl, stream, status):
    reply = await vl.generate([ONE] * MAX_MODEL_LEN, stream=stream)
    assert reply.status == status
    assert reply.refused(400, f"The decoder prompt (length {MAX_MODEL_LEN})")


async def test_a_rank_that_is_not_there_is_refused(vl):
    for rank, status in [("0", 200), ("1", 400)]:
        headers = {"X-data-parallel-rank": rank}
        async with vl.session.post(GENERATE, json=vl.request(TEXT), headers=headers) as response:
            assert response.status == status


async def test_a_pause_aborts_with_a_200_and_the_reply_can_be_resumed(vl):
    finish, _ = await vl.begin(TEXT, max_tokens=4000)
    await vl.post("/pause")
    cut = await finish()
    num_tokens = len(cut.token_ids)
    assert (cut.status, cut.ending, len(cut.rows)) == (200, ("abort", None), len(TEXT) + num_tokens - 1)
    assert cut.choices[-1]["weight_versions"] == [{"version": "default", "start": 0, "end": num_tokens}]

    await vl.post("/update_weight_version", {"new_version": "7"})
    await vl.post("/resume")
    rest = await vl.generate(TEXT + cut.token_ids, routed_experts_prompt_start=len(cut.rows))
    assert (len(rest.rows), rest.choices[-1]["weight_versions"]) == (2, [{"version": "7", "start": 0, "end": 2}])


@pytest.mark.parametrize("mode", ["abort", "wait"])
async def test_a_paused_engine_refuses_requests_and_stays_healthy(vl, mode):
    await vl.post(f"/pause?mode={mode}")
    whole, streamed = await vl.generate(TEXT), await vl.generate(TEXT, stream=True)
    assert (whole.status, streamed.status) == (503, 200)
    assert whole.refused(503, "paused")
    assert streamed.refused(503, "paused")
    assert await vl.get("/health") == ""


async def test_a_wait_pause_lets_running_requests_finish(vl):
    finish, _ = await vl.begin(TEXT, max_tokens=60)
    await vl.post("/pause?mode=wait")
    assert len((await finish()).token_ids) == 60


async def test_a_keep_pause_freezes_requests_and_splits_their_versions(vl):
    finish, _ = await vl.begin(TEXT, max_tokens=400)
    await vl.post("/pause?mode=keep")
    queued = asyncio.create_task(vl.generate(TEXT))
    await asyncio.wait([queued], timeout=0.3)
    await vl.post("/update_weight_version", {"new_version": "7"})
    await vl.post("/resume")
    before, after = (await finish()).choices[-1]["weight_versions"]
    assert (before["version"], before["start"]) == ("default", 0)
    assert after == {"version": "7", "start": before["end"], "end": 400}
    assert (await queued).choices[-1]["weight_versions"] == [{"version": "7", "start": 0, "end": 2}]


async def test_a_client_that_leaves_stops_its_request(vl):
    before = await vl.metric("vllm:generation_tokens_total")
    _, response = await vl.begin(TEXT, max_tokens=4000)

    async def is_running():
        return await vl.metric("vllm:num_requests_running") == 1

    await eventually(is_running)
    response.close()
    await vl.post("/pause?mode=wait")  # returns once nothing runs
    assert await vl.metric("vllm:generation_tokens_total") - before < 4000


async def test_an_idle_connection_is_closed_but_not_within_4_seconds(vl):
    url = URL(vl.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    start = time.monotonic()
    writer.write(b"GET /health HTTP/1.1\r\nHost: engine\r\n\r\n")
    assert (await asyncio.wait_for(reader.read(), 60)).startswith(b"HTTP/1.1 200")
    assert time.monotonic() - start > 4
    writer.close()


async def test_the_key_guards_generation_but_not_health(omni):
    async with Vllm(omni.url, "wrong") as stranger:
        reply = await stranger.generate(TEXT, top_k=5)
        assert (reply.status, reply.body) == (401, {"error": "Unauthorized"})
        assert (await stranger.session.get("/v1/models")).status == 401
        assert await stranger.get("/health") == ""


@both_ways
async def test_sampling_masks_hold_each_sampled_token(omni, stream):
    reply = await omni.generate(TEXT, top_k=5, max_tokens=4, stream=stream)
    masks = [mask for choice in reply.choices for mask in choice["sampling_mask"]]
    assert all(token in mask and len(mask) <= 5 for token, mask in zip(reply.token_ids, masks, strict=True))


@pytest.mark.parametrize("params", [{}, {"top_k": 5, "temperature": 0}])
async def test_sampling_masks_need_top_k_and_say_nothing_of_it(omni, params):
    reply = await omni.generate(TEXT, **params)
    assert (reply.status, reply.error["message"]) == (500, "")
