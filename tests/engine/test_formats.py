"""Every file format that the service takes, on real vLLM with the tiny Qwen3-Omni."""

import base64

import anthropic
import numpy as np
import openai
import pytest

from tests.engine.rollouts import assert_media, play, prompt_of, served
from tests.engine.vllm_client import Vllm
from tests.support import media
from tests.support.media import audio_part, frames_part, user, video_part
from tests.support.served import refused
from turnbridge import client as native

SHORT = {"max_tokens": 1, "top_k": 5, "seed": 0}


@pytest.fixture
async def api(omni_engine, tmp_path):
    async with served(omni_engine, tmp_path) as api:
        yield api


@pytest.fixture
async def vllm(omni_engine):
    async with Vllm(omni_engine.url, omni_engine.api_key) as client:
        yield client


@pytest.mark.parametrize("modality", ["image", "audio", "video"])
async def test_each_gives_the_prompt_of_vllms_chat_route_and_comes_back_unchanged(api, vllm, modality):
    async with native.AsyncClient(api.url) as client:
        for name, file in media.every_format(modality).items():
            rollout = await client.create(sampling=SHORT)
            await rollout.turn(native.user(getattr(native, f"{modality}_part")(file)))
            (sample,) = await rollout.samples()
            theirs = await vllm.chat_prompt([user(getattr(media, f"{modality}_part")(file))])
            assert sample.token_ids[:-1].tolist() == theirs, name
            assert sample.files(modality) == [file], name
            assert [image.mode for image in sample.images()] == ["RGB"] * (modality == "image"), name


async def test_one_file_can_be_a_video_and_its_soundtrack(api, vllm):
    film, other = media.video("navy", with_sound=True), media.video("olive", with_sound=True)
    _, sample = await play(api, user(video_part(film)), user(audio_part(film)), user("And?"), sampling=SHORT)
    assert_media(sample, ("video", film), ("audio", film))
    both = user(audio_part(other), video_part(other))
    (turn,), _ = await play(api, both, sampling=SHORT)
    assert prompt_of(turn) == await vllm.chat_prompt([both])


async def test_a_video_can_be_sent_as_images(api, vllm):
    message = user(frames_part(*(media.noise_image(seed, format="jpeg") for seed in range(4))))
    async with native.AsyncClient(api.url) as client:
        rollout = await client.create(sampling=SHORT)
        first = await rollout.turn(message)
        await rollout.turn("More")
        (sample,) = await rollout.samples()
        assert (await rollout.audit()).tokens_match
    assert first.token_ids[:-1].tolist() == await vllm.chat_prompt([message])
    url = message["content"][0]["video_url"]["url"]
    assert (await api.samples(rollout.id))[0]["media"][0]["url"] == url
    assert (sample.media[0].url, sample.files("video")) == (url, [url.partition(",")[2].encode()])


async def test_a_video_in_which_the_engine_finds_no_frame_is_named(api):
    with refused(400, "invalid_media", "messages[0].content[0]"):
        await api.turn(await api.create(), None, [user(video_part(media.video(format="ts")))], **SHORT)


async def test_the_sdks_and_paths_carry_them(api, tmp_path):
    avif, tiff = media.image("teal", format="avif"), media.image("teal", format="tiff")
    m4a, weba = media.audio(format="m4a"), media.audio(format="weba")
    files = {"a.avif": avif, "a.TIF": tiff, "a.m4a": m4a, "a.weba": weba, "a.mkv": media.video(format="mkv")}
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    async with native.AsyncClient(api.url) as client:
        rollout = await client.create(sampling=SHORT)
        keys = {"base_url": rollout.base_url, "api_key": rollout.api_key}
        await rollout.turn(native.user(*(tmp_path / name for name in files)))
        async with openai.AsyncOpenAI(**keys) as sdk:
            parts = media.input_audio_part(m4a, "m4a"), audio_part(weba, "webm;codecs=opus")
            await sdk.chat.completions.create(model="any", messages=[user(*parts)])
            part = {"type": "input_image", "image_url": media.data_url(tiff, "image/tiff")}
            await sdk.responses.create(model="any", input=[user(part)])
        async with anthropic.AsyncAnthropic(**keys | {"base_url": rollout.base_url.removesuffix("/v1")}) as sdk:
            source = {"type": "base64", "media_type": "image/avif", "data": base64.b64encode(avif).decode()}
            await sdk.messages.create(model="any", max_tokens=1, messages=[user({"type": "image", "source": source})])
        samples = await rollout.samples()
    sent = [[base64.b64decode(item.url.partition(",")[2]) for item in sample.media] for sample in samples]
    assert sent == [list(files.values()), [m4a, weba], [tiff], [avif]]
    assert np.array_equal(samples[2].images()[0], np.full((64, 64, 3), (0, 128, 128)))
