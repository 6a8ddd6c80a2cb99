"""Where vLLM's Rust frontend differs, held against the fake engine and the real one alike."""

from tests.engine.rollouts import assert_media, play
from tests.engine.vllm_client import IMAGE, TEXT, new_uuid, part
from tests.support import media
from tests.support.real_engine import MAX_MODEL_LEN
from tests.support.service import routing_of, service


async def test_a_part_needs_its_data_every_time(rust):
    uuid = new_uuid()
    reply = await rust.generate(IMAGE, part("image", media.image(), uuid))
    (place,) = reply.body["mm_placeholders"]["image"]
    assert place["is_embed"] == [True] * place["length"]
    assert (await rust.generate(IMAGE, part("image", uuid=uuid))).refused(400, "missing field `url`")


async def test_refusals(rust):
    assert (await rust.generate(TEXT, logit_bias={"5": 1})).status == 400
    assert (await rust.generate(TEXT * MAX_MODEL_LEN)).refused(400, "This model's maximum context length is")


async def test_the_service_plays_image_turns_on_it(rust_url, tmp_path):
    images = [media.noise_image(seed) for seed in range(3)]
    tails = [media.user(media.image_part(data), "What is it?") for data in images]
    async with service(rust_url, tmp_path) as api:
        for streamed in (False, True):
            _, sample = await play(api, *tails, streamed=streamed, sampling={"max_tokens": 4})
            assert_media(sample, *(("image", data) for data in images))
            assert len(routing_of(sample)) == len(sample["token_ids"]) - 1
