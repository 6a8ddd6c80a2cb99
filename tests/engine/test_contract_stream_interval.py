"""`stream_interval`, held against the fake engine and the real one alike."""

import itertools

from tests.engine.vllm_client import TEXT


async def test_events_come_at_the_first_token_at_each_interval_and_at_the_end(omni):
    options = {"max_tokens": 11, "top_k": 5, "seed": 1}
    whole, reply = (
        await omni.generate(TEXT, **options),
        await omni.generate(TEXT, **options, stream=True, stream_interval=4),
    )
    ends = set(itertools.accumulate(len(choice["token_ids"]) for choice in reply.choices))
    assert 11 in ends and ends <= {1, 5, 9, 11}  # a busy server merges events
    assert (reply.token_ids, reply.logprobs, reply.ending) == (whole.token_ids, whole.logprobs, whole.ending)
    assert [ids for choice in reply.choices for ids in choice["sampling_mask"]] == whole.choices[0]["sampling_mask"]
    assert reply.rows.shape == whole.rows.shape


async def test_an_abort_sends_the_tokens_that_were_held_back(omni):
    finish, _ = await omni.begin(TEXT, max_tokens=3000, top_k=5, stream_interval=3000)
    await omni.post("/pause?mode=abort")
    await omni.post("/resume")
    reply = await finish()
    assert (len(reply.choices), reply.ending[0]) == (2, "abort")
    assert len(reply.token_ids) == len(reply.logprobs) == reply.choices[-1]["weight_versions"][-1]["end"]


async def test_an_interval_below_one_is_refused(omni):
    assert (await omni.generate(TEXT, stream_interval=0)).refused(400, "stream_interval must be at least 1")
