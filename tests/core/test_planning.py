"""What a turn will ask of the engine."""

import pytest

from tests.core.cases import ENGINE, engine, plan
from turnbridge.chat import Setup
from turnbridge.errors import BudgetExceeded, ContextLengthExceeded, InvalidRequest
from turnbridge.turn.plan import TurnRequest, resolve_sampling
from turnbridge.wire.rollouts import RolloutOptions
from turnbridge.wire.sampling import Sampling, StructuredOutputs

RAW = engine(logprobs_mode="raw_logprobs")


def resolve(own, asked, on=ENGINE, salt=b"", accept_raw=False, train_constrained=None, **fields):
    request = TurnRequest(parent=None, messages=[], setup=Setup(), sampling=Sampling(**asked), **fields)
    options = RolloutOptions(sampling=Sampling(**own), train_constrained=train_constrained)
    return resolve_sampling(request, options, salt, on, accept_raw=accept_raw)


@pytest.mark.parametrize(
    ("own", "asked", "used"),
    [
        ({}, {}, {"temperature": 1.0}),
        ({"top_k": 5, "temperature": 0.5}, {"top_k": 9}, {"temperature": 0.5, "top_k": 9}),
        ({"temperature": 0.001}, {}, {"temperature": 0.01}),
        ({"temperature": 0.5}, {"temperature": 0}, {"temperature": 0}),
        ({"seed": 3}, {"seed": 4}, {"temperature": 1.0, "seed": 4}),
        ({"seed": 3}, {"seed": -1}, {"temperature": 1.0}),
        ({}, {"stop": list("abcda")}, {"temperature": 1.0, "stop": list("abcda")}),
    ],
)
def test_the_sampling_that_is_used(own, asked, used):
    assert resolve(own, asked).given == used


def test_a_rollouts_seed_differs_by_salt_and_repeats():
    seeds = [resolve({"seed": 3}, {}, salt=salt).seed for salt in (b"a", b"b", b"a")]
    assert seeds[0] == seeds[2] != seeds[1]


@pytest.mark.parametrize(
    ("own", "asked", "on", "param"),
    [
        ({"min_tokens": 5}, {"max_tokens": 4}, ENGINE, "min_tokens"),
        ({}, {"structured_outputs": StructuredOutputs()}, ENGINE, "structured_outputs"),
        ({}, {"structured_outputs": StructuredOutputs(regex="a", choice=["a"])}, ENGINE, "structured_outputs"),
        ({}, {"stop": list("abcde")}, ENGINE, "stop"),
        ({}, {}, engine(has_sampling_mask=True), "top_k"),
        ({"top_k": 5}, {"temperature": 0}, engine(has_sampling_mask=True), "temperature"),
        ({"temperature": 0.7}, {}, RAW, "temperature"),
        ({}, {"bad_words": ["a"]}, RAW, "bad_words"),
    ],
)
def test_sampling_that_is_refused(own, asked, on, param):
    with pytest.raises(InvalidRequest) as caught:
        resolve(own, asked, on)
    assert caught.value.param == f"sampling.{param}"


def test_raw_logprobs_serve_what_they_cannot_mislead():
    assert resolve({"temperature": 0, "top_k": 5}, {}, RAW).top_k == 5
    assert resolve({"temperature": 0.7}, {}, RAW, accept_raw=True).temperature == 0.7
    assert resolve({}, {"bad_words": ["a"]}, RAW, is_restricted=True).bad_words == ["a"]
    with pytest.raises(InvalidRequest, match="bad_words"):
        resolve({}, {"bad_words": ["a"]}, RAW, is_restricted=True, train_constrained=True)


@pytest.mark.parametrize(
    ("fields", "num_prompt", "result"),
    [
        ({}, 40, 60),
        ({"sampling": {"max_tokens": 7}}, 40, 7),
        ({"sampling": {"max_tokens": 70}, "budget": 50}, 40, 10),
        ({"budget": 500}, 99, 1),
        ({}, 100, ContextLengthExceeded),
        ({"budget": 500}, 100, ContextLengthExceeded),
        ({"budget": 50}, 50, BudgetExceeded),
        ({"budget": 50}, 120, BudgetExceeded),
        ({"budget": 50, "budget_is_context": True}, 50, ContextLengthExceeded),
    ],
)
def test_the_room_for_a_reply(fields, num_prompt, result):
    if isinstance(result, int):
        assert plan(**fields).max_tokens(num_prompt) == result
    else:
        with pytest.raises(result):
            plan(**fields).max_tokens(num_prompt)


@pytest.mark.parametrize(
    ("fields", "can_resume"),
    [
        ({"sampling": {"temperature": 0.5, "repetition_penalty": 1.2, "min_tokens": 3, "stop": "a"}}, True),
        ({"sampling": {"bad_words": ["a"]}}, True),
        ({"sampling": {"bad_words": ["a b"]}, "bans_phrases": True}, False),
        ({"sampling": {"presence_penalty": 0.1}}, False),
        ({"sampling": {"thinking_token_budget": 0}}, False),
        ({"sampling": {"structured_outputs": StructuredOutputs(regex="a")}}, False),
    ],
)
def test_which_replies_can_resume(fields, can_resume):
    assert plan(**fields).can_resume is can_resume
