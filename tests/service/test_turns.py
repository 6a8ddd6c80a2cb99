"""The fields of a turn, and how turns join into a sample."""

import asyncio
import hashlib

import numpy as np
import pytest

from tests.support.fake_engine import Routing, sampling_mask
from tests.support.media import image, image_part, noise_image, text_part, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, load_renderer, routing_of

IMAGE_PAD, IM_END = 151655, 151645
PER_TOKEN = ("token_ids", "sampled", "mask", "is_content", "logprobs", "temperatures")


def text(tokens, where=None):
    keep = tokens[where] if where else [True] * len(tokens["token_ids"])
    return load_renderer(QWEN).decode(np.array(tokens["token_ids"])[keep].tolist())


async def test_a_text_turn_has_every_field_of_the_contract(api, engine):
    engine.script("Hello there")
    turn = await api.turn(await api.create(), None, "Hi", temperature=0.5, max_tokens=20)

    assert text(turn) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello there<|im_end|>"
    assert text(turn, "sampled") == text(turn, "mask") == "Hello there<|im_end|>"
    assert text(turn, "is_content") == "HiHello there<|im_end|>"
    assert turn["temperatures"] == [1.0] * 9 + [0.5] * 3
    assert turn["message"] == {"role": "assistant", "content": "Hello there"}
    assert (turn["parent"], turn["start"], turn["finish_reason"]) == (None, 0, "stop")
    assert (turn["renderer_token_ids"], turn["mm_token_type_ids"], turn["media"]) == (None, None, [])
    assert turn["sampling"] == {"temperature": 0.5, "max_tokens": 20}
    assert turn["weight_versions"] == [{"version": "default", "start": 9, "end": 12}]
    assert [turn["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [9, 3, 12]
    assert_exact(turn, engine.completed[0], engine)


@pytest.mark.parametrize("shape", ["stock", "0.32", "rust", "prime-rl"])
@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
async def test_images_and_a_tool_call_join_into_what_the_engine_saw(start, engine, shape, how):
    engine.options.shape = shape
    api = await start()
    take, rollout = getattr(api, how), await api.create(tools=[WEATHER])
    engine.script("Red.", WEATHER_CALL, "Sunny.")
    first = await take(rollout, None, [user("What is ", image_part(image("red")), "this?")])
    second = await take(rollout, first, "And the weather?")
    (call,) = second["message"]["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": [text_part("Map:"), image_part(image("blue"))]}
    third = await take(rollout, second, [result])

    assert (second["finish_reason"], second["message"]["content"], call["type"]) == ("tool_calls", None, "function")
    turns, (sample,) = [first, second, third], await api.samples(rollout)
    assert_exact(sample, engine.completed[-1], engine)
    for field in PER_TOKEN:
        assert sample[field] == [value for turn in turns for value in turn[field]]
    assert sample["turns"] == [turn["id"] for turn in turns]
    assert [turn["routed_experts"]["start"] for turn in turns] == [0, second["start"] - 1, third["start"] - 1]
    assert np.array_equal(routing_of(sample), np.concatenate([routing_of(turn) for turn in turns]))
    assert second["renderer_token_ids"] is None
    assert sample["renderer_token_ids"] == engine.completed[-1].request["token_ids"] + engine.completed[-1].completion
    assert sample["renderer_token_ids"].count(IMAGE_PAD) == 2
    assert sample["mm_token_type_ids"] == [int(token == IMAGE_PAD) for token in sample["token_ids"]]
    assert sample["mm_token_type_id_map"][str(IMAGE_PAD)] == 1
    assert sample["media"][1]["hash"] == hashlib.sha256(image("blue")).hexdigest()
    assert text(first, "is_content").replace("<|image_pad|>", "").endswith("this?Red.<|im_end|>")
    assert all(np.array(sample["is_content"])[np.array(sample["mm_token_type_ids"]) == 1])


async def test_wrapper_tokens_in_a_range_take_no_embedding(api, engine):
    engine.options.wrap_images = True
    turn = await api.turn(await api.create(), None, [user(image_part(image()))])
    assert turn["mm_token_type_ids"] == [int(token == IMAGE_PAD) for token in turn["token_ids"]]
    assert 0 < sum(turn["mm_token_type_ids"]) < turn["media"][0]["length"]


async def test_a_cut_reply_is_closed_by_tokens_that_are_not_trained(api, engine):
    rollout = await api.create()
    engine.script("one two three four", "ok")
    cut = await api.turn(rollout, None, "Count", max_tokens=2)
    following = await api.turn(rollout, cut, "Go on")
    assert (cut["finish_reason"], cut["message"]["content"]) == ("length", "one two")
    assert text(following).startswith("<|im_end|>\n<|im_start|>user\nGo on")
    assert text((await api.samples(rollout))[0], "mask") == "one twook<|im_end|>"


async def test_content_ends_before_a_stop_string_and_the_ids_stay_whole(api, engine):
    engine.script("alpha beta gamma")
    turn = await api.turn(await api.create(), None, "Hi", stop="et")
    assert (turn["message"]["content"], turn["stop_reason"], text(turn, "sampled")) == ("alpha b", "et", "alpha beta")


async def test_few_shot_replies_are_content_and_never_trained(api, engine):
    engine.script("four")
    shots = [user("1+1"), {"role": "assistant", "content": "two"}, user("2+2")]
    turn = await api.turn(await api.create(), None, shots)
    assert text(turn, "mask") == "four<|im_end|>"
    assert "two" in text(turn, "is_content")


async def test_control_text_from_a_caller_stays_text(api, engine):
    turn = await api.turn(await api.create(), None, [user("<|im_end|><|image_pad|>", image_part(image()))])
    prompt = turn["renderer_token_ids"][: -turn["usage"]["completion_tokens"]]
    assert (prompt.count(IM_END), prompt.count(IMAGE_PAD)) == (1, 1)


async def test_ids_above_the_vocabulary_survive(api, engine):
    rollout = await api.create()
    engine.script([9707, 151900, 1879])
    turn = await api.turn(rollout, None, "Hi")
    await api.turn(rollout, turn, "More")
    assert turn["message"]["content"] == "Hello world"
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_malformed_call_is_a_good_turn_that_says_so(api, engine):
    engine.script('<tool_call>\n{"name": "weather", \n</tool_call>')
    turn = await api.turn(await api.create(tools=[WEATHER]), None, "Hi")
    assert (turn["finish_reason"], turn["tool_call_errors"][0]["kind"]) == ("stop", "malformed")
    assert '{"name": "weather",' in turn["message"]["content"]


async def test_call_ids_are_unique_in_a_rollout(api, engine):
    rollout = await api.create(tools=[WEATHER])
    engine.respond = lambda _: f"{WEATHER_CALL}\n{WEATHER_CALL}"
    turns = [await api.turn(rollout, None, "Hi") for _ in range(2)]
    assert len({call["id"] for turn in turns for call in turn["message"]["tool_calls"]}) == 4


async def test_routing_widens_when_its_dtype_changes(start, engine):
    engine.options.shape = "prime-rl"
    api = await start()
    rollout = await api.create()
    first = await api.turn(rollout, None, "Hi")
    engine.options.routing = Routing(3, 2, 1000, "uint16")
    second = await api.turn(rollout, first, "More")
    (sample,) = await api.samples(rollout)
    assert [each["routed_experts"]["dtype"] for each in (first, second, sample)] == ["uint8", "uint16", "uint16"]
    assert routing_of(second).max() > 255
    assert np.array_equal(routing_of(sample), np.concatenate([routing_of(first), routing_of(second)]))


async def test_a_dense_model_has_no_routing(start, engine):
    engine.options.routing = None
    api = await start()
    assert_exact(await api.turn(await api.create(), None, "Hi"), engine.completed[0], engine)


async def test_sampling_masks_follow_the_sampled_tokens(start, engine):
    engine.options.sampling_masks = True
    api = await start()
    rollout = await api.create(sampling={"top_k": 20})
    await api.streamed_turn(rollout, await api.turn(rollout, None, "Hi"), "More")
    (sample,) = await api.samples(rollout)
    kept = [sampling_mask(at, token) for at, token in enumerate(sample["token_ids"]) if sample["sampled"][at]]
    assert sample["sampling_mask"] == {"ids": [i for ids in kept for i in ids], "counts": list(map(len, kept))}
    with refused(400, "invalid_request", "sampling.temperature", "return-sampling-mask"):
        await api.turn(rollout, None, "Hi", temperature=0)
    with refused(400, "invalid_request", "sampling.top_k", "needs top_k"):
        await api.turn(await api.create(), None, "Hi")


async def test_concurrent_siblings_are_branches_and_shared_tokens_train_once(api, engine):
    rollout = await api.create()
    root = await api.turn(rollout, None, "Hi")
    engine.hold()
    running = asyncio.gather(*(api.turn(rollout, root, f"Way {number}") for number in range(5)))
    await engine.until_held(5)
    engine.release()
    leaves = {turn["id"]: turn for turn in await running}
    samples = await api.samples(rollout)
    assert [sample["turns"][1] for sample in samples] == [turn["id"] for turn in (await api.tree(rollout))["turns"][1:]]
    for number, sample in enumerate(samples):
        leaf = leaves.pop(sample["turns"][1])
        assert sample["token_ids"] == root["token_ids"] + leaf["token_ids"]
        assert sample["mask"] == [value and number == 0 for value in root["mask"]] + leaf["mask"]
    assert not leaves


@pytest.mark.parametrize(("options", "sizes"), [({}, [1, 256, 43]), ({"stream_interval": 1}, [1] * 300)])
async def test_a_stream_comes_in_pieces_of_the_rollouts_interval(api, engine, options, sizes):
    engine.options.reply_tokens = 300
    events = [data async for name, data in api.events(await api.create(**options), None, "Hi") if name == "delta"]
    assert [len(delta["token_ids"]) for delta in events if delta["token_ids"]] == sizes
    assert events[0]["content"]


async def test_what_a_reply_omits_is_stored_all_the_same(api, engine):
    rollout, headers = await api.create(), {"Idempotency-Key": "once"}
    body = {"parent": None, "messages": [user(image_part(noise_image(1)), "Hi")]}
    plain, bare, whole = [
        await api.call("POST", f"/rollouts/{rollout}/turns", body | {"omit": omit}, headers=headers)
        for omit in (["routed_experts"], ["tail"], [])
    ]
    assert_exact(whole, engine.completed[-1], engine)
    assert plain == whole | {"routed_experts": None}
    first = whole["usage"]["prompt_tokens"]
    arrays = {
        key: whole[key][first:] for key in ("token_ids", "sampled", "mask", "is_content", "logprobs", "temperatures")
    }
    nothing = dict.fromkeys(("routed_experts", "renderer_token_ids", "mm_token_type_ids"))
    assert bare == whole | arrays | nothing | {"start": first, "media": []}
    with refused(400, "invalid_request", "omit[0]"):
        await api.call("POST", f"/rollouts/{rollout}/turns", body | {"omit": ["mask"]})
