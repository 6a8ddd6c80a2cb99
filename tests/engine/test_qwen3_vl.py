"""The service on real vLLM with the tiny Qwen3-VL-MoE."""

import json

import pytest

from tests.engine.rollouts import assert_media, assert_transformers_agrees, play, prompt_of, served
from tests.engine.vllm_client import IM_END, IMAGE_PAD, VIDEO, Vllm, forcing
from tests.support import media
from tests.support.media import image_part, text_part, user, video_part
from tests.support.real_engine import MAX_IMAGES, MAX_MODEL_LEN
from tests.support.served import WEATHER, WEATHER_CALL, refused
from tests.support.service import QWEN, load_renderer, routing_of

SHORT = {"max_tokens": 4, "seed": 0}
FIRST, SECOND, THIRD = (media.noise_image(seed, size) for seed, size in enumerate([(64, 64), (128, 96), (96, 160)]))


@pytest.fixture
async def api(vl_engine, tmp_path):
    async with served(vl_engine, tmp_path) as api:
        yield api


@pytest.fixture
async def vllm(vl_engine):
    async with Vllm(vl_engine.url) as client:
        yield client


def saying(text):
    return {"max_tokens": 64, **forcing([*load_renderer(QWEN).encode(text), IM_END])}


def tool_result(turn, *parts):
    return {"role": "tool", "tool_call_id": turn["message"]["tool_calls"][0]["id"], "content": list(parts)}


async def test_one_forward_pass_reproduces_a_rollout_with_images_and_a_tool_call(api):
    rollout = await api.create(tools=[WEATHER], sampling={"max_tokens": 24, "seed": 1})
    first = await api.turn(rollout, None, [user("Look:", image_part(FIRST), "What is it?")])
    call = await api.turn(rollout, first, [user(image_part(SECOND), "And the weather?")], **saying(WEATHER_CALL))
    third = await api.streamed_turn(rollout, call, [tool_result(call, text_part("Rain."), image_part(THIRD))])
    await api.turn(rollout, third, [user(image_part(FIRST), "Again?")], temperature=0.7)
    await api.turn(rollout, first, [user("Or this?", image_part(THIRD))])

    (function,) = (item["function"] for item in call["message"]["tool_calls"])
    assert call["finish_reason"] == "tool_calls"
    assert (function["name"], json.loads(function["arguments"])) == ("weather", {"city": "Oslo"})
    long, short = await api.samples(rollout)
    assert_media(long, *(("image", data) for data in (FIRST, SECOND, THIRD, FIRST)))
    assert (sum(long["mask"]), sum(short["mask"])) == (3 * 24, 24)
    assert await api.metric("media_saved_bytes_total") > await api.metric("media_sent_bytes_total")
    await assert_transformers_agrees(long, short)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "Hello, wörld"},
        user(image_part(FIRST), "What is it?"),
        user("This", image_part(SECOND), "or", image_part(FIRST), "or", image_part(SECOND)),
        user("Watch", video_part(media.video()), "then see", image_part(FIRST)),
    ],
    ids=["text", "image", "images", "video"],
)
async def test_a_prompt_equals_that_of_vllms_chat_route(api, vllm, message):
    (turn,), _ = await play(api, message, sampling=SHORT)
    assert prompt_of(turn) == await vllm.chat_prompt([message])


async def test_a_bridged_history_equals_that_of_vllms_chat_route(api, vllm):
    rollout, video = await api.create(tools=[WEATHER]), media.video("blue", format="webm")
    history = [{"role": "system", "content": "Be brief."}, user(video_part(video, "webm"), "Where is it?")]
    call = await api.turn(rollout, None, history, **saying(WEATHER_CALL))
    result = tool_result(call, image_part(SECOND), text_part("Rain."), video_part(video, "webm"))
    last = await api.turn(rollout, call, [result], **SHORT)

    whole = await vllm.chat_prompt([*history, call["message"], result], tools=[WEATHER], tool_choice="none")
    assert call["token_ids"] + prompt_of(last) == whole
    (sample,) = await api.samples(rollout)
    assert_media(sample, ("video", video), ("image", SECOND), ("video", video))
    assert len(routing_of(sample)) == len(sample["token_ids"]) - 1
    start = sample["renderer_token_ids"].index(VIDEO[0])
    assert sample["renderer_token_ids"][start : start + 3] == VIDEO


async def test_every_image_format_and_colour_mode_works(api):
    files = [media.image("teal", format=format) for format in media.IMAGE_FORMATS]
    files += [media.image("teal", mode=mode) for mode in ("1", "L", "LA", "P", "RGBA", "I;16")]
    files += [media.image("teal", format="jpeg", mode="CMYK")]
    _, sample = await play(api, user(*map(image_part, files)), sampling=SHORT)
    assert_media(sample, *(("image", data) for data in files))


async def test_a_placeholder_is_never_sampled_or_read_from_text(api):
    sampling = SHORT | {"logit_bias": {IMAGE_PAD: 100}}
    tails = user("<|vision_start|><|image_pad|><|vision_end|>"), user("<|image_pad|>", image_part(FIRST))
    _, sample = await play(api, *tails, sampling=sampling)
    assert_media(sample, ("image", FIRST))


async def test_ids_that_the_tokenizer_lacks_are_kept(api):
    turns, _ = await play(api, user("a"), user("b"), streamed=True, sampling=SHORT | {"logit_bias": {151900: 100}})
    assert [turn["token_ids"][-4:] for turn in turns] == [[151900] * 4] * 2


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
async def test_the_engines_refusals_are_named_and_the_rollout_goes_on(api, how):
    rollout, turn = await api.create(sampling=SHORT), getattr(api, how)
    new, huge = media.noise_image([7, len(how)]), media.image(size=(1024, 1024))
    first = await turn(rollout, None, [user(image_part(FIRST))])
    with refused(400, "context_length_exceeded"):
        await turn(rollout, first, [user(image_part(new), *[image_part(huge)] * (MAX_MODEL_LEN // 1024))])
    with refused(400, "unsupported_content", match="limit-mm-per-prompt"):
        await turn(rollout, first, [user(*[image_part(new)] * MAX_IMAGES)])
    with refused(400, "unsupported_content", "messages[0].content[1]"):
        await turn(rollout, first, [user("Listen", media.audio_part(media.audio()))])
    with refused(400, "invalid_media", "messages[0].content[0]"):
        await turn(rollout, first, [user(video_part(media.video(frames=1)))])
    with refused(400, "invalid_media", "messages[0].content[0]"):
        await turn(rollout, first, [user(image_part(new[: len(new) // 2]))])
    with refused(400, "invalid_request"):
        await turn(rollout, first, [user(image_part(new))], structured_outputs={"grammar": "root ::= ("})
    await turn(rollout, first, [user(image_part(new))])
    (sample,) = await api.samples(rollout)
    assert_media(sample, ("image", FIRST), ("image", new))
