"""Where vLLM's Rust frontend differs, held against the fake engine and the real one alike."""

from tests.engine.vllm_client import IMAGE, TEXT, new_uuid, part
from tests.support import media
from tests.support.real_engine import MAX_MODEL_LEN


async def test_a_part_needs_its_data_every_time(rust):
    uuid = new_uuid()
    reply = await rust.generate(IMAGE, part("image", media.image(), uuid))
    (place,) = reply.body["mm_placeholders"]["image"]
    assert place["is_embed"] == [True] * place["length"]
    assert (await rust.generate(IMAGE, part("image", uuid=uuid))).refused(400, "missing field `url`")


async def test_refusals(rust):
    assert (await rust.generate(TEXT, logit_bias={"5": 1})).status == 400
    assert (await rust.generate(TEXT * MAX_MODEL_LEN)).refused(400, "This model's maximum context length is")
