"""One reply from several engine calls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.cases import IMAGE, IMAGE_TAIL, STOP, chunk, echo, engine, plan, rows
from turnbridge.engine.protocol import MediaRange
from turnbridge.rollout.records import join_routing, unpack_ids
from turnbridge.turn.completion import Completion
from turnbridge.wire.tokens import WeightVersion


def letters(token_ids):
    return "".join(map(chr, token_ids))


def play(completion, token_ids, finish_reason, version="1", dtype="uint8"):
    """One engine call that samples these tokens. Returns what it was asked for."""
    generation = completion.next_generation()
    asked = generation.request
    ids, ranges = [10, 11, *asked.token_ids], {}
    if IMAGE in ids:
        ids[3:4], ranges = [IMAGE] * 3, {"image": [MediaRange(3, 3, None)]}
    first = asked.first_row
    routing = None if first is None else rows(first, len(ids) + len(token_ids) - 1 - first, dtype)
    versions = [WeightVersion(version, 0, len(token_ids))]
    generation.add(chunk(echo(ids, **ranges), token_ids, finish_reason, rows=routing, weight_versions=versions))
    completion.accept(generation)
    return asked


@given(st.lists(st.tuples(st.lists(st.integers(30, 39), max_size=3), st.sampled_from(["uint8", "uint16"])), max_size=5))
def test_aborts_anywhere_give_one_reply_with_every_row_and_version(pieces):
    completion = Completion(plan(engine=engine(has_routing=True)), letters)
    for number, (token_ids, dtype) in enumerate(pieces):
        play(completion, token_ids, "abort", str(number), dtype)
    play(completion, [STOP], "stop", "last")
    tokens, sampled = completion.tokens(), [token for token_ids, _ in pieces for token in token_ids]
    assert unpack_ids(tokens.expanded).tolist() == [20, 21, *sampled, STOP]
    routing = join_routing(completion.routing)
    assert (routing.shape, routing.dtype) == (tokens.rows.shape, tokens.rows.dtype)
    assert np.frombuffer(routing.data, routing.dtype).tolist() == list(range(tokens.end - 1))
    by_token = [span.version for span in tokens.weight_versions for _ in range(span.start, span.end)]
    assert by_token == [*(str(number) for number, (token_ids, _) in enumerate(pieces) for _ in token_ids), "last"]
    assert (tokens.weight_versions[0].start, completion.restarts) == (4, 0)


def test_token_limits_carry_over():
    completion = Completion(plan(sampling={"max_tokens": 5, "min_tokens": 3}), letters)
    calls = [play(completion, ids, "abort") for ids in ([30, 31], [32, 33], [34])]
    assert [(call.sampling.max_tokens, call.sampling.min_tokens) for call in calls] == [(5, 3), (3, 1), (1, 0)]
    assert completion.finish_reason == "length"


@pytest.mark.parametrize(
    ("before", "after", "steps", "ending"),
    [("xa", "b", 1, "abc"), ("xab", "", 0, "abc"), ("xa", "z", 1, None), ("xy", "", 0, None)],
)
def test_a_stop_string_across_the_join(before, after, steps, ending):
    completion = Completion(plan(sampling={"stop": "abc"}), letters)
    play(completion, list(before.encode()), "abort")
    assert [play(completion, [token], "length").sampling.max_tokens for token in after.encode()] == [1] * steps
    last = play(completion, [ord("c")], "length")
    assert (last.sampling.max_tokens == 1, completion.stop_reason) == (bool(ending), ending)


def test_a_reply_that_cannot_resume_starts_again_and_counts_it():
    completion = Completion(plan(sampling={"presence_penalty": 1}), letters)
    for token_ids in ([30], [], [31, 32]):
        play(completion, token_ids, "abort")
    assert play(completion, [33, STOP], "stop").token_ids == [20, 21]
    assert (completion.token_ids, completion.restarts) == ([33, STOP], 2)


@pytest.mark.parametrize(("sampling", "kept"), [({}, [STOP]), ({"presence_penalty": 1}, [])])
def test_new_media_under_a_budget_is_measured_with_one_token(sampling, kept):
    completion = Completion(plan(tail=IMAGE_TAIL, budget=20, sampling=sampling), letters)
    assert play(completion, [STOP], "stop").sampling.max_tokens == 1
    assert (completion.token_ids, completion.max_tokens, completion.restarts) == (kept, 13, 0)
