"""What one engine call must satisfy."""

import pytest

from tests.core.cases import AUDIO, IMAGE, IMAGE_TAIL, STOP, chunk, echo, engine, plan, rows
from turnbridge.engine.protocol import EchoedPrompt, MediaRange
from turnbridge.errors import EngineError, PrefixMismatch
from turnbridge.turn.checks import check_prompt
from turnbridge.turn.completion import Completion
from turnbridge.wire.tokens import WeightVersion

PROMPT = echo([10, 11, 20, 21])


@pytest.mark.parametrize(
    ("inside", "is_embed", "embedded"),
    [([IMAGE] * 3, None, None), ([5, IMAGE, 6], [False, True, False], b"\0\1\0"), ([5, IMAGE, 6], False, b"\0\1\0")],
)
def test_a_placeholder_is_expanded_in_place(inside, is_embed, embedded):
    tail = check_prompt(plan(tail=IMAGE_TAIL), echo([10, 11, 20, *inside, 21], image=[MediaRange(3, 3, is_embed)]), [])
    assert (tail.token_ids, tail.content) == ([20, *inside, 21], [(3, 7)])
    assert [(item.offset, item.length, item.embedded) for item in tail.media] == [(3, 3, embedded)]


def test_a_prefix_that_was_compared_as_bytes_is_left_out():
    assert check_prompt(plan(), EchoedPrompt([20, 21, 30], True, {}), [30]).token_ids == [20, 21]


@pytest.mark.parametrize(
    ("prompt", "detail"),
    [
        (echo([10, 12, 20, IMAGE, 21], image=[MediaRange(3, 1)]), "stored prefix differs at position 1"),
        (echo([10, 11, 20, IMAGE, 22], image=[MediaRange(3, 1)]), "tail differs at position 4"),
        (echo([10, 11, 20, IMAGE, 21, 9], image=[MediaRange(3, 1)]), "tail differs at position 5"),
        (echo([10, 11, 20, IMAGE, 21], image=[MediaRange(2, 1)]), "range is at 2"),
        (echo([10, 11, 20, IMAGE, 21], image=[MediaRange(3, 9)]), "range is at 3"),
        (echo([10, 11, 20, AUDIO, 21], image=[MediaRange(3, 1)]), "does not hold image tokens"),
        (echo([10, 11, 20, 5, IMAGE, 21], image=[MediaRange(3, 2, None)]), "does not hold image tokens"),
        (echo([10, 11, 20, IMAGE, 21], audio=[MediaRange(3, 1)]), "other modalities"),
    ],
)
def test_a_prompt_that_differs(prompt, detail):
    with pytest.raises(PrefixMismatch) as caught:
        check_prompt(plan(tail=IMAGE_TAIL), prompt, [])
    assert detail in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("flags", "reply", "cause"),
    [
        ({}, chunk(None, [30]), "did not return prompt_token_ids"),
        ({}, chunk(PROMPT, [30] * 4), "more tokens"),
        ({}, chunk(PROMPT, [30], logprobs=[0.5]), "above 0"),
        ({}, chunk(PROMPT, [IMAGE]), "sampled a media placeholder"),
        ({}, chunk(PROMPT, []), "no tokens"),
        ({}, chunk(PROMPT, [30], "error"), "finish_reason 'error'"),
        ({}, chunk(PROMPT, [30], sampling_mask=[[31]]), "sampling masks"),
        ({}, chunk(PROMPT, [30, STOP], weight_versions=[WeightVersion("1", 0, 1)]), "weight versions"),
        ({"has_sampling_mask": True}, chunk(PROMPT, [30]), "sampling masks"),
        ({"has_routing": True}, chunk(PROMPT, [30]), "no routed experts"),
        ({"has_routing": True}, chunk(PROMPT, [30], rows=rows(0, 5)), "5 routing rows where 4"),
        ({"has_routing": True}, chunk(PROMPT, [30], rows=rows(1, 4)), "from position 0"),
    ],
)
def test_a_reply_that_does_not_fit(flags, reply, cause):
    generation = Completion(plan(engine=engine(**flags), sampling={"max_tokens": 3}), str).next_generation()
    with pytest.raises(EngineError, match=cause):
        generation.add(reply)
        generation.check_whole()
