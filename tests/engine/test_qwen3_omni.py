"""The service on real vLLM with the tiny Qwen3-Omni: audio, images and video in order, and sampling masks."""

import itertools
import re

import numpy as np
import pytest

from tests.engine.rollouts import assert_media, play, prompt_of, served
from tests.engine.vllm_client import Vllm, part
from tests.support import media
from tests.support.media import audio_part, image_part, input_audio_part, user, video_part
from tests.support.served import refused
from tests.support.service import OMNI, load_renderer, routing_of

SHORT = {"max_tokens": 4, "top_k": 5, "seed": 0}
LOW, HIGH = media.audio(220, seconds=0.5), media.audio(880, seconds=1.5)
RED, BLUE = media.image("red"), media.image("blue")


@pytest.fixture
async def api(omni_engine, tmp_path):
    async with served(omni_engine, tmp_path) as api:
        yield api


@pytest.fixture
async def vllm(omni_engine):
    async with Vllm(omni_engine.url, omni_engine.api_key) as client:
        yield client


async def test_audio_image_audio_keep_their_order_and_the_text_between(api):
    message = user(audio_part(LOW), "one", image_part(RED), "two", input_audio_part(HIGH), "three")
    (turn,), sample = await play(api, message, sampling=SHORT)
    assert_media(sample, ("audio", LOW), ("image", RED), ("audio", HIGH))
    assert sample["media"][0]["length"] < sample["media"][2]["length"]
    text = re.sub(r"(<\|\w+_pad\|>)+", "...", load_renderer(OMNI).decode(prompt_of(turn)))
    assert text == (
        "<|im_start|>user\n<|audio_start|>...<|audio_end|>one<|vision_start|>...<|vision_end|>two"
        "<|audio_start|>...<|audio_end|>three<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_files_of_one_length_reach_the_model_in_order(api, vllm):
    """Token counts cannot tell these apart, but the model's routing can."""
    _, sample = await play(api, user(image_part(RED), image_part(BLUE)), user(image_part(RED)), sampling=SHORT)

    async def routing(*files):
        parts = [part("image", data) for data in files]
        return (await vllm.generate(sample["renderer_token_ids"][:-1], *parts, top_k=5, max_tokens=1)).rows

    assert np.array_equal(routing_of(sample), await routing(RED, BLUE, RED))
    assert not np.array_equal(routing_of(sample), await routing(BLUE, RED, RED))


@pytest.mark.parametrize(
    "message",
    [
        user(image_part(RED), "What is it?"),
        user("Transcribe:", audio_part(LOW)),
        user(input_audio_part(HIGH), "Transcribe."),
        user(video_part(media.video()), "What happens?"),
        user(audio_part(LOW), "one", image_part(RED), "two", audio_part(HIGH)),
    ],
    ids=["image", "audio_url", "input_audio", "video", "mixed"],
)
async def test_a_prompt_equals_that_of_vllms_chat_route(api, vllm, message):
    (turn,), _ = await play(api, message, sampling=SHORT)
    assert prompt_of(turn) == await vllm.chat_prompt([message])


async def test_every_format_works_in_any_turn_and_so_does_the_same_file_twice(api):
    sounds = [media.audio(format=format) for format in media.AUDIO_FORMATS]
    videos = [media.video(format=format) for format in media.VIDEO_FORMATS]
    once = media.audio(333)
    _, sample = await play(
        api,
        user(audio_part(once), audio_part(once), *map(video_part, videos, media.VIDEO_FORMATS)),
        user(*map(input_audio_part, sounds, media.AUDIO_FORMATS)),
        user(video_part(videos[0]), audio_part(once), image_part(BLUE)),
        sampling=SHORT,
    )
    assert_media(
        sample,
        *[("audio", once), ("audio", once), *(("video", data) for data in videos)],
        *(("audio", data) for data in sounds),
        *[("video", videos[0]), ("audio", once), ("image", BLUE)],
    )
    assert len(routing_of(sample)) == len(sample["token_ids"]) - 1


async def test_a_tool_result_can_hold_every_modality(api):
    video = media.video("green")
    result = user(audio_part(HIGH), "and", image_part(RED), video_part(video)) | {"role": "tool", "tool_call_id": "1"}
    _, sample = await play(api, user("Fetch them."), result, sampling=SHORT)
    assert_media(sample, ("audio", HIGH), ("image", RED), ("video", video))


@pytest.mark.parametrize(
    "damaged",
    [
        audio_part(LOW[:30] + b"x" * 3000),
        audio_part(media.audio(format="flac")[:1000]),
        audio_part(media.audio(format="ogg")[:1000]),
        audio_part(media.audio(seconds=0.001)),
        video_part(media.video()[:900]),
        video_part(media.video(frames=1)),
        image_part(media.image(size=(1, 900))),
    ],
    ids=["wav header", "cut flac", "cut ogg", "too short", "cut mp4", "one frame", "too thin"],
)
async def test_a_file_that_the_engine_cannot_use_is_named(api, damaged):
    with refused(400, "invalid_media", "messages[0].content[1]"):
        await api.turn(await api.create(), None, [user("Here:", damaged)], **SHORT)


@pytest.mark.parametrize("streamed", [False, True])
async def test_sampling_masks_are_the_ids_that_logprobs_are_normalised_over(api, vllm, streamed):
    sampling = {"max_tokens": 6, "top_k": 4, "seed": 3}
    _, sample = await play(api, user(image_part(RED), "Hi"), user("More"), streamed=streamed, sampling=sampling)
    ids, counts = iter(sample["sampling_mask"]["ids"]), sample["sampling_mask"]["counts"]
    positions = np.flatnonzero(sample["sampled"])
    assert counts == [4] * 12
    for position, count in zip(positions, counts, strict=True):
        after = len(sample["token_ids"]) - position
        prompt = sample["renderer_token_ids"][:-after]
        reply = await vllm.generate(prompt, part("image", RED), max_tokens=1, top_k=4, logprobs=4)
        (entry,) = reply.choices[0]["logprobs"]["content"]
        kept = {top["token_id"]: top["logprob"] for top in entry["top_logprobs"]}
        assert set(itertools.islice(ids, count)) == set(kept)
        assert sample["logprobs"][position] == pytest.approx(kept[sample["token_ids"][position]], abs=5e-4)


@pytest.mark.parametrize("sampling", [{}, {"top_k": 5, "temperature": 0}])
async def test_sampling_that_gives_no_mask_is_refused_by_name(api, sampling):
    with refused(400, "invalid_request", match="top_k"):
        await api.turn(await api.create(), None, "Hi", max_tokens=2, **sampling)
