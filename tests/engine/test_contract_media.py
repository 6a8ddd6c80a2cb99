"""What the service assumes of vLLM's media handling, held against the fake engine and the real one alike."""

import base64
import io

import pytest
from PIL import Image

from tests.engine.vllm_client import (
    AUDIO,
    AUDIO_PAD,
    IMAGE,
    IMAGE_PAD,
    TEXT,
    VIDEO,
    VIDEO_PAD,
    VISION_END,
    VISION_START,
    new_uuid,
    part,
)
from tests.support import media
from tests.support.real_engine import MAX_IMAGES, MAX_MODEL_LEN

# Both engines give these two different lengths.
SMALL, LARGE = media.image("red", (64, 64)), media.image("blue", (128, 96))


def lengths(reply):
    return [len(tokens) for tokens in reply.covered("image")]


async def test_images_expand_in_place_and_in_order(vl):
    reply = await vl.generate(TEXT + IMAGE + TEXT + IMAGE, part("image", SMALL), part("image", LARGE))
    first, second = reply.covered("image")
    assert set(first + second) == {IMAGE_PAD}
    assert len(first) != len(second)
    assert reply.prompt == [*TEXT, VISION_START, *first, VISION_END, *TEXT, VISION_START, *second, VISION_END]
    assert [place["is_embed"] for place in reply.body["mm_placeholders"]["image"]] == [None, None]
    assert len(reply.rows) == len(reply.prompt) + 1
    swapped = await vl.generate(IMAGE * 2, part("image", LARGE), part("image", SMALL))
    assert swapped.covered("image") == [second, first]


async def test_qwen3_vl_replaces_all_three_tokens_of_a_video(vl):
    reply = await vl.generate(TEXT + VIDEO + TEXT, part("video", media.video()))
    (tokens,) = reply.covered("video")
    assert reply.prompt == TEXT + tokens + TEXT
    assert tokens[0] != VISION_START
    assert tokens.count(VISION_START) == tokens.count(VISION_END) == 2
    assert reply.body["mm_placeholders"]["video"][0]["is_embed"] == [token == VIDEO_PAD for token in tokens]


async def test_omni_replaces_only_pads_and_binds_by_order_within_a_modality(omni):
    parts = [part("image", SMALL), part("video", media.video()), *(part("audio", media.audio(440, n)) for n in (1, 2))]
    reply = await omni.generate(AUDIO + IMAGE + AUDIO + VIDEO, *parts, top_k=5)
    (image,), (video,), (first, second) = map(reply.covered, ["image", "video", "audio"])
    assert (set(image), set(video), set(first + second)) == ({IMAGE_PAD}, {VIDEO_PAD}, {AUDIO_PAD})
    pieces = [(AUDIO, first), (IMAGE, image), (AUDIO, second), (VIDEO, video)]
    assert reply.prompt == [token for (start, _, end), pads in pieces for token in (start, *pads, end)]


async def test_a_sampled_audio_pad_takes_the_next_item(omni):
    reply = await omni.generate([*TEXT, AUDIO_PAD, *TEXT, *AUDIO], part("audio", media.audio()), top_k=5)
    assert reply.body["mm_placeholders"]["audio"][0]["offset"] == len(TEXT)
    assert reply.prompt[-3:] == AUDIO


async def test_a_sampled_image_pad_takes_the_next_item_and_spare_placeholders_stay(vl):
    reply = await vl.generate([*TEXT, IMAGE_PAD, *TEXT, *IMAGE], part("image", SMALL))
    assert reply.body["mm_placeholders"]["image"][0]["offset"] == len(TEXT)
    assert reply.prompt[-3:] == IMAGE


async def test_a_uuid_stands_for_data_until_a_pause(vl):
    uuid = new_uuid()
    miss = await vl.generate(IMAGE * 2, part("image", uuid=uuid), part("image", uuid=new_uuid()), stream=True)
    assert miss.status == 400
    assert miss.refused(400, "Cache miss for image at index 0, 1 but data is not provided.")
    sent = await vl.generate(IMAGE, part("image", LARGE, uuid))
    assert (await vl.generate(IMAGE, part("image", uuid=uuid))).prompt == sent.prompt

    for query, status in [("?clear_cache=false", 200), ("", 400)]:
        await vl.post("/pause" + query)
        await vl.post("/resume")
        assert (await vl.generate(IMAGE, part("image", uuid=uuid))).status == status


async def test_a_new_uuid_used_twice_needs_its_data_twice(vl):
    uuid = new_uuid()
    once = await vl.generate(IMAGE * 2, part("image", SMALL, uuid), part("image", uuid=uuid))
    assert once.refused(400, "Cache miss for image at index 1 but")
    assert (await vl.generate(IMAGE * 2, *[part("image", SMALL, uuid)] * 2)).status == 200


async def test_a_known_uuid_with_other_data_gives_the_old_image(vl):
    uuid = new_uuid()
    old = await vl.generate(IMAGE, part("image", SMALL, uuid))
    assert lengths(await vl.generate(IMAGE, part("image", LARGE, uuid))) == lengths(old)


async def test_a_late_refusal_breaks_the_next_request_with_that_media_once(vl):
    image = part("image", SMALL, new_uuid())
    assert (await vl.generate(TEXT, image)).refused(400, "Failed to apply prompt replacement")
    assert (await vl.generate(IMAGE, image)).refused(500, "Internal server error")
    assert (await vl.generate(IMAGE, image)).status == 200


async def test_media_that_overflows_the_context_is_not_cached(vl):
    uuid = new_uuid()
    reply = await vl.generate(TEXT[:1] * (MAX_MODEL_LEN - 4) + IMAGE, part("image", LARGE, uuid))
    assert reply.refused(400, "The decoder prompt (length")
    assert (await vl.generate(IMAGE, part("image", uuid=uuid))).refused(400, "Cache miss")


async def test_the_limit_on_one_requests_decoded_media_is_named(vl):
    huge = io.BytesIO()
    Image.new("1", (8000, 7500)).save(huge, "png")  # three of them take 720 MB, at 4 bytes a pixel
    reply = await vl.generate(IMAGE * 3, *(part("image", huge.getvalue(), new_uuid()) for _ in range(3)))
    assert reply.refused(400, "exceeds VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES")


async def test_media_sent_to_a_paused_engine_works_after_it_resumes(vl):
    image = part("image", SMALL, new_uuid())
    await vl.post("/pause")
    assert (await vl.generate(IMAGE, image)).status == 503
    await vl.post("/resume")
    assert (await vl.generate(IMAGE, image)).status == 200


@pytest.mark.parametrize("spell", [base64.encodebytes, lambda data: base64.b64encode(data).rstrip(b"=")])
async def test_wrapped_or_unpadded_base64_is_refused(vl, spell):
    data = SMALL + b"\0" * ((1 - len(SMALL)) % 3)
    reply = await vl.generate(IMAGE, {"type": "image_url", "url": f"data:image/png;base64,{spell(data).decode()}"})
    assert reply.status == 400


async def test_media_that_cannot_be_used_is_refused(vl):
    assert (await vl.generate(IMAGE, part("image", b"junk"))).refused(400, "Failed to load image")
    assert (await vl.generate(VIDEO, part("video", media.video(frames=1)))).status in (400, 500)
    assert (await vl.generate(AUDIO, part("audio", media.audio()))).refused(400, "At most 0 audio(s)")
    assert (await vl.generate(IMAGE, {"type": "file"})).refused(400, "Unsupported content_parts type")
    too_many = await vl.generate(IMAGE * (MAX_IMAGES + 1), *[part("image", SMALL)] * (MAX_IMAGES + 1))
    assert too_many.refused(400, f"At most {MAX_IMAGES} image(s)")
