"""Inline media: every spelling of a file is that file, and the engine gets it once."""

import base64
import hashlib
import random
import textwrap
from contextlib import suppress
from urllib.parse import quote

import pytest

from tests.support.fake_engine import FakeEngine, Status, StreamError
from tests.support.media import (
    AUDIO_FORMATS,
    VIDEO_FORMATS,
    animation,
    audio,
    audio_part,
    data_url,
    every_format,
    frames_part,
    image,
    image_part,
    input_audio_part,
    noise_image,
    user,
    video,
    video_part,
)
from tests.support.served import assert_exact, refused
from tests.support.service import OMNI, Refused, service
from turnbridge.errors import InvalidMedia, TooLarge
from turnbridge.media import MIME_TYPES, read_inline
from turnbridge.settings import Settings

MODES = {
    "png": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "jpeg": ["RGB", "L", "CMYK"],
    "webp": ["RGB", "RGBA"],
    "gif": ["P", "L"],
    "bmp": ["RGB", "P", "1"],
    "avif": ["RGB", "RGBA"],
    "tiff": ["RGB", "RGBA", "CMYK", "I;16", "F", "1"],
}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def sent_data(exchange):
    return ["url" in part for part in exchange.parts]


async def test_every_image_format_and_mode_works_under_a_wrong_label(api, engine):
    engine.options.decode_media = True
    for format, modes in MODES.items():
        for mode in modes:
            rollout, file = await api.create(), image("teal", format=format, mode=mode)
            await api.turn(rollout, None, [user(image_part(file, "heic"))])
            (item,) = (await api.samples(rollout))[0]["media"]
            assert (item["hash"], item["url"]) == (hashlib.sha256(file).hexdigest(), data_url(file, f"image/{format}"))


async def test_every_spelling_of_base64_is_the_same_file(api, engine):
    file = noise_image(1) + b"\0" * (1 - len(noise_image(1)) % 3 + 3)
    text, head = base64.b64encode(file).decode(), "data:image/png;base64,"
    assert text.endswith("==") and "+" in text
    parts = [
        url_part(head + "\r\n".join(textwrap.wrap(text, 76)) + "\n"),
        url_part(head + text.rstrip("=")),
        url_part(head + base64.urlsafe_b64encode(file).decode()),
        url_part(head + quote(text)),
        url_part(f" DATA:;charset=utf-8;BASE64,{text}"),
        {"type": "image_url", "image_url": head + text},
        {"type": "image_url", "image_url": {"url": head + text, "detail": "low"}, "uuid": "mine", "text": None},
    ]
    turn = await api.turn(await api.create(), None, [user(*parts)])
    assert [item["hash"] for item in turn["media"]] == [hashlib.sha256(file).hexdigest()] * len(parts)
    assert {(part["url"], part["uuid"]) for part in engine.completed[0].parts} == {
        (head + text, turn["media"][0]["hash"])
    }


@pytest.mark.parametrize(
    ("part", "code", "cause"),
    [
        (url_part("/tmp/cat.png"), "invalid_media", "inline"),
        (url_part("file:///tmp/cat.png"), "invalid_media", "inline"),
        (url_part("data:image/png;base64,@@@@"), "invalid_media", "base64"),
        (url_part("data:image/png;base64,é"), "invalid_media", "base64"),
        (url_part("data:image/png;base64,"), "invalid_media", "PNG"),
        (image_part(b"<svg></svg>"), "invalid_media", "PNG"),
        (image_part(image(format="eps")), "invalid_media", "PNG"),
        (image_part(image(format="pdf")), "invalid_media", "PNG"),
        (image_part(image(format="avif")[:60]), "invalid_media", "PNG"),
        (image_part(image()[:20]), "invalid_media", "PNG"),
        (video_part(b"#EXTM3U\n"), "invalid_media", "MP4"),
        (video_part(b"ffconcat version 1.0\n"), "invalid_media", "MP4"),
        (video_part(image(format="tiff")), "invalid_media", "MP4"),
        *((video_part(audio(format=name)), "invalid_media", "as audio") for name in ("m4a", "weba", "opus", "wav")),
        (frames_part(image(), b"text"), "invalid_media", "Frame 1"),
        (audio_part(audio()), "unsupported_content", "no audio"),
        ({"type": "file", "file": {"file_id": "f"}}, "unsupported_content", "'file'"),
        ({"type": "image_url"}, "invalid_request", "needs the field"),
    ],
)
async def test_a_part_that_cannot_be_used_is_refused_by_name(api, engine, part, code, cause):
    with refused(400, code, "messages[1].content[1]", cause):
        await api.turn(await api.create(), None, [user("Hi"), user("See", part)])
    assert not engine.exchanges


async def test_a_url_is_never_fetched(api, engine):
    with refused(400, "invalid_media"):
        await api.turn(await api.create(), None, [user(url_part(f"{engine.url}/health"))])


async def test_audio_image_and_video_keep_their_order_in_any_format(tmp_path):
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path, OMNI) as api:
        sounds = [audio(format=format) for format in AUDIO_FORMATS]
        films = [video(format=format) for format in VIDEO_FORMATS]
        rollout = await api.create()
        parts = [input_audio_part(sounds[0]), image_part(image()), "between", *map(audio_part, sounds)]
        first = await api.turn(rollout, None, [user(*parts)])
        await api.turn(rollout, first, [{"role": "tool", "content": list(map(video_part, films))}])
        (sample,) = await api.samples(rollout)
    assert_exact(sample, engine.completed[-1], engine)
    files = [sounds[0], image(), *sounds, *films]
    assert [item["hash"] for item in sample["media"]] == [hashlib.sha256(file).hexdigest() for file in files]
    assert [sample["mm_token_type_ids"][item["offset"]] for item in sample["media"]] == [3, 1, *[3] * len(sounds), 2, 2]


def read(modality, data):
    return read_inline(modality, data_url(data, "x/y"), Settings(model="any"), "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("modality", ["image", "audio", "video"])
def test_a_damaged_file_of_any_format_is_taken_or_refused_and_nothing_else(modality):
    rng, settings = random.Random(0), Settings(model="any")
    for name, file in every_format(modality).items():
        assert read(modality, file).mime in MIME_TYPES, name
        for _ in range(40):
            damaged = bytearray(file[: rng.choice([len(file), rng.randrange(1, 200)])])
            for _ in range(rng.randrange(4)):
                damaged[rng.randrange(min(len(damaged), 200))] = rng.randrange(256)
            with suppress(InvalidMedia, TooLarge):
                assert read_inline(modality, data_url(damaged, "x/y"), settings, "").mime in MIME_TYPES, name


def test_a_files_type_does_not_depend_on_its_modality():
    """The store keeps one copy of a file for all rollouts."""
    for format in ("mp4", "webm", "ogv"):
        film = video(format=format, with_sound=True)
        assert read("audio", film) == read("video", film)
        assert read("audio", film).mime.startswith("video/")
    assert read("image", animation("gif")) == read("video", animation("gif"))
    labels = [read("audio", audio(format=name)).mime for name in ("m4a", "weba", "ogg")]
    assert labels == ["audio/mp4", "audio/webm", "audio/ogg"]


async def test_a_video_that_is_sent_as_images_is_held_to_the_limits(start):
    api = await start(max_media=3, max_image_pixels=5000)
    with refused(413, "too_large", match="max_media"):
        await api.turn(await api.create(), None, [user(frames_part(*[image()] * 4))])
    with refused(413, "too_large", match="max_image_pixels"):
        await api.turn(await api.create(), None, [user(frames_part(image(), image(size=(99, 99))))])


async def grow(api, count):
    rollout, turn = await api.create(), None
    for seed in range(count):
        turn = await api.turn(rollout, turn, [user(image_part(noise_image(seed)))])
    return rollout, turn


async def test_each_file_goes_to_the_engine_once(api, engine):
    await grow(api, 3)
    assert list(map(sent_data, engine.exchanges)) == [[True], [False, True], [False, False, True]]
    sizes = [len(data_url(noise_image(seed), "image/png")) for seed in range(3)]
    assert await api.metric("media_sent_bytes_total") == sum(sizes)
    assert await api.metric("media_saved_bytes_total") == 2 * sizes[0] + sizes[1]


async def test_a_cache_miss_sends_the_data_again_and_then_hashes_again(api, engine):
    rollout, turn = await grow(api, 2)
    engine.clear_media_cache()
    await api.turn(rollout, await api.streamed_turn(rollout, turn, "More"), "More")
    assert list(map(sent_data, engine.exchanges[2:])) == [[False, False], [True, True], [False, False]]
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_an_engine_that_never_caches_is_not_asked_twice_for_each_turn(api, engine):
    rollout, turn = await grow(api, 1)
    for _ in range(12):
        engine.clear_media_cache()
        await api.turn(rollout, turn, "More")
    assert len(engine.completed) == 13
    assert len(engine.exchanges) < 13 + 12


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
@pytest.mark.parametrize(
    "complaint",  # those of vLLM with --mm-processor-cache-gb 0, for an image and for a video
    [
        "Failed to apply Qwen3VLProcessor (TypeError: only a single or a list of entries is supported",
        "cannot unpack non-iterable NoneType object",
    ],
)
async def test_an_engine_with_its_cache_off_gets_the_data(api, engine, how, complaint):
    rollout, turn = await grow(api, 1)
    engine.fail(Status(400, complaint))
    await getattr(api, how)(rollout, turn, "More")
    assert list(map(sent_data, engine.exchanges[1:])) == [[False], [True]]
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_refusal_after_tokens_is_never_taken_for_a_miss(api, engine):
    rollout, turn = await grow(api, 1)
    engine.options.token_delay = 0.01
    engine.fail(StreamError(2, 400))
    with pytest.raises(Refused, match="engine_unavailable"):
        await api.streamed_turn(rollout, turn, "More")
    assert len(engine.exchanges) == 2


async def test_an_engine_that_refuses_hashes_is_asked_once(start, engine):
    engine.options.shape = "rust"
    await grow(await start(), 4)
    assert len(engine.exchanges) == len(engine.completed) + 1 == 5


async def test_a_bare_500_is_retried_with_the_data(api, engine):
    rollout, turn = await grow(api, 1)
    engine.fail(Status(500))
    await api.turn(rollout, turn, "More")
    assert list(map(sent_data, engine.exchanges[1:])) == [[False], [True]]


async def test_a_video_that_the_engine_fails_on_is_named(api, engine):
    engine.fail(*[Status(500, "division by zero")] * 3)
    with refused(400, "invalid_media", "messages[0].content[0]", "two frames"):
        await api.turn(await api.create(), None, [user(video_part(video(frames=1)))])


@pytest.mark.parametrize(
    ("message", "status", "code"),
    [
        ("CUDA out of memory", 502, "engine_error"),
        ("Internal server error", 502, "engine_error"),
        ("Error opening <_io.BytesIO object>: Error in WAV/W64/RF64 file.", 400, "invalid_media"),
        ("Error : flac decoder lost sync.", 400, "invalid_media"),
        ("Internal psf_fseek() failed.", 400, "invalid_media"),
    ],
)
async def test_only_a_decoders_failure_is_blamed_on_the_media(tmp_path, message, status, code):
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path, OMNI) as api:
        engine.fail(*[Status(500, message)] * 3)
        with refused(status, code) as caught:
            await api.turn(await api.create(), None, [user(audio_part(audio()), video_part(video()))])
        assert caught.value.headers["x-should-retry"] == str(status == 502).lower()


@pytest.mark.parametrize(
    "complaint",
    [
        "Choice '[]' cannot be an empty list",
        "thinking_token_budget is set but reasoning_config is not configured.",
        "min_count must be >= 2 to detect repetitive patterns in engine output.",
    ],
)
async def test_sampling_that_the_engine_refuses_is_not_blamed_on_the_media(api, engine, complaint):
    engine.fail(Status(400, complaint))
    with refused(400, "invalid_request", "sampling"):
        await api.turn(await api.create(), None, [user(image_part(image()))])
