"""Labels, turn rewards, abandoned branches, and which sample each token trains in."""

import random
from collections import Counter

import msgspec
import pytest

from tests.support.served import refused


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


async def turn(api, rollout, parent, *texts, label=None, headers=None, **sampling):
    body = {"parent": parent, "messages": said(*texts), "label": label, "sampling": sampling}
    return (await api.call("POST", f"/rollouts/{rollout}/turns", body, headers=headers))["id"]


def trained(sample):
    """The turns in its loss, read off its mask."""
    spans = [span for span in sample["turn_spans"] if all(sample["mask"][span["first_sampled"] : span["end"]])]
    assert spans == [span for span in sample["turn_spans"] if span["trained"]]
    assert sum(sample["mask"]) == sum(span["end"] - span["first_sampled"] for span in spans)
    return [span["id"] for span in spans]


async def test_spans_tile_the_sample_and_carry_each_turns_credit(api):
    rollout = await api.create()
    plan = await turn(api, rollout, None, "Plan", label="plan")
    act = await turn(api, rollout, plan, "Act", max_tokens=2, temperature=0.5)
    await api.finish(rollout, reward=1, turn_rewards={plan: 0.25})
    (sample,) = await api.samples(rollout)
    first, second = sample["turn_spans"]
    assert (first["start"], first["end"], second["end"]) == (0, second["start"], len(sample["token_ids"]))
    assert trained(sample) == [plan, act]
    assert (first["label"], first["reward"], first["finish_reason"]) == ("plan", 0.25, "stop")
    assert (second["label"], second["reward"], second["finish_reason"]) == (None, None, "length")
    assert (second["sampling"]["temperature"], [second["model"]]) == (0.5, sample["models"])

    await api.finish(rollout, turn_rewards={act: -1})
    turns = (await api.tree(rollout))["turns"]
    assert [(each["label"], each["reward"]) for each in turns] == [("plan", 0.25), (None, -1)]


@pytest.mark.parametrize("path", ["chat/completions", "messages", "responses"])
async def test_a_harness_labels_a_turn_by_header_or_else_by_model(api, path):
    rollout = await api.create()
    body = {"model": "small"} | ({"input": "Hi"} if path == "responses" else {"messages": said("Hi"), "max_tokens": 9})
    for headers in ({}, {"X-Turn-Label": "tïtle"}):
        await api.call("POST", f"/rollouts/{rollout}/v1/{path}", body, headers=headers)
    with refused(400, "invalid_request", match="X-Turn-Label"):
        await api.call("POST", f"/rollouts/{rollout}/v1/{path}", body, headers={"X-Turn-Label": "x" * 257})
    assert [each["label"] for each in (await api.tree(rollout))["turns"]] == ["small", "tïtle"]


async def test_a_key_replays_only_under_the_same_label(api):
    rollout, key = await api.create(), {"Idempotency-Key": "k"}
    first = await turn(api, rollout, None, "Hi", label="main", headers=key)
    assert await turn(api, rollout, None, "Hi", label="main", headers=key) == first
    with refused(409, "idempotency_conflict"):
        await turn(api, rollout, None, "Hi", label="title", headers=key)


async def test_a_label_keeps_its_turns_where_another_label_ends_their_branch(api):
    rollout = await api.create()
    main = await turn(api, rollout, None, "Fix it", label="main")
    summary = await turn(api, rollout, main, "Sum up", label="summary")
    title = await turn(api, rollout, None, "A title", label="title")
    (only,) = await api.samples(rollout, label="main")
    assert (only["turns"], trained(only), only["index"], only["num_samples"]) == ([main], [main], 0, 1)
    others = await api.samples(rollout, label=["summary", "title"])
    assert [(each["turns"], trained(each)) for each in others] == [([main, summary], [summary]), ([title], [title])]
    assert [(each["index"], each["num_samples"]) for each in others] == [(0, 2), (1, 2)]
    assert await api.samples(rollout, label="other") == []


async def test_a_dead_end_does_not_own_the_turns_that_it_shares(api):
    rollout = await api.create()
    first = await turn(api, rollout, None, "Go")
    bad, worse = await turn(api, rollout, first, "Out"), await turn(api, rollout, first, "Out", "Error")
    good = await turn(api, rollout, first, "Out", "Error", "Error")
    samples = await api.samples(rollout)
    assert [(each["abandoned"], trained(each)) for each in samples] == [
        (True, [bad]),
        (True, [worse]),
        (False, [first, good]),
    ]
    assert [trained(each) for each in await api.samples(rollout, abandoned="false")] == [[first, good]]
    assert [trained(each) for each in await api.samples(rollout, abandoned="true")] == [[bad], [worse]]


@pytest.mark.parametrize(
    "later",
    [
        said("Go", "On"),
        said("Go"),
        said("Stop", "On", "Now"),
        [*said("Go", "On"), {"role": "assistant", "content": "Edited"}, *said("More")],
    ],
    ids=["sampled again", "shorter", "other messages", "the reply, edited"],
)
async def test_other_siblings_are_not_abandoned(api, later):
    rollout = await api.create()
    await turn(api, rollout, None, "Go", "On")
    await api.turn(rollout, None, later)
    assert [each["abandoned"] for each in await api.samples(rollout)] == [False, False]


@pytest.mark.parametrize("seed", range(4))
async def test_each_turn_that_passes_a_filter_trains_exactly_once(api, seed):
    rng, rollout, made = random.Random(seed), await api.create(), {}
    for _ in range(24):
        parent, texts, label = rng.choice([None, *made][:8]), rng.choices("xy", k=rng.randint(1, 3)), rng.choice("ab")
        made[await turn(api, rollout, parent, *texts, label=label)] = parent, texts, label
    for texts in (["z"], ["z", "x"]):
        made[await turn(api, rollout, parent, *texts, label="b")] = parent, texts, "b"
    order, parents = list(made), {parent for parent, _, _ in made.values()}
    dead = {
        id
        for id, (parent, texts, _) in made.items()
        for other, more, _ in map(made.get, order[order.index(id) :])
        if id not in parents and other == parent and len(more) > len(texts) and more[: len(texts)] == texts
    }
    assert dead
    for query, expected in [
        ({}, order),
        ({"abandoned": "false"}, set(made) - dead),
        ({"abandoned": "true"}, dead),
        ({"label": "a"}, [id for id in made if made[id][2] == "a"]),
        ({"label": "b", "abandoned": "false"}, [id for id in set(made) - dead if made[id][2] == "b"]),
    ]:
        samples = await api.samples(rollout, **query)
        assert Counter(id for each in samples for id in trained(each)) == Counter(expected)
        assert [each["abandoned"] for each in samples] == [each["turns"][-1] in dead for each in samples]


async def test_a_bad_finish_changes_nothing(api):
    rollout = await api.create()
    first, path = await turn(api, rollout, None, "Hi"), f"/rollouts/{rollout}/finish"
    before = await api.tree(rollout)
    with refused(404, "turn_not_found", "turn_rewards", match="turn_0"):
        await api.finish(rollout, reward=1, failed=True, turn_rewards={first: 1, "turn_0": 1})
    for number in ("NaN", "Infinity", "1e999", "null", '"1"', "true"):
        with refused(400, "invalid_request"):
            await api.call("POST", path, data=f'{{"reward": 1, "turn_rewards": {{"{first}": {number}}}}}')
    with refused(400, "invalid_request", "label"):
        await turn(api, rollout, None, "Hi", label="")
    assert await api.tree(rollout) == before


async def test_a_span_with_a_huge_integer_in_its_schema_still_packs(api):
    rollout = await api.create()
    await turn(api, rollout, None, "Hi", structured_outputs={"json": {"type": "integer", "maximum": 2**70}})
    async with api.http.get(f"/rollouts/{rollout}/samples", headers={"Accept": "application/msgpack"}) as response:
        (span,) = msgspec.msgpack.decode(await response.read())["samples"][0]["turn_spans"]
    assert (span["constrained"], span["trained"]) == (True, False)
    assert span["sampling"]["structured_outputs"]["json"]["maximum"] == str(2**70)
