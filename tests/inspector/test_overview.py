"""`GET /overview`, and the filters that narrow a list to what it counted."""

import pytest

from tests.inspector.rollouts import insert, training_run
from tests.support.served import WEATHER, refused


async def overview(api, **query):
    return await api.call("GET", "/overview", params=query)


async def listed(api, **query):
    return (await api.call("GET", "/rollouts", params={"limit": 1000} | query))["rollouts"]


def tally(rollouts):
    flags = {"finished": "finished", "failed": "failed", "cut": "num_cut", "forked": "num_forks"}
    flags |= {"bad_call": "num_bad_calls"}
    rewards = [each["reward"] for each in rollouts if each["reward"] is not None]
    return {
        "count": len(rollouts),
        **{name: sum(bool(each[field]) for each in rollouts) for name, field in flags.items()},
        "rewarded": len(rewards),
        "reward": pytest.approx(sum(rewards)),
        **{name: sum(each[f"num_{name}"] for each in rollouts) for name in ("tokens", "sampled")},
    }


async def assert_bins_match(api, name, bins, **filters):
    for each in bins:
        bounds = {f"min_{name}": repr(each["low"]), f"max_{name}": repr(each["high"])}
        assert len(await listed(api, **filters, **bounds)) == each["count"]


async def test_it_counts_what_turns_and_finishes_stored(api, engine):
    empty = await overview(api)
    assert empty.pop("total") == tally([]) and not any(empty.values())
    cut, bad, _ = [await api.create(tools=[WEATHER], group="g") for _ in range(3)]
    engine.script("Too long a reply", "<tool_call>\nnonsense\n</tool_call>")
    await api.turn(cut, None, "Hi", max_tokens=2)
    await api.turn(bad, None, "Hi")
    await api.finish(bad, reward=0.25, failed=True)

    seen = await overview(api, by="group")
    assert seen["total"] == tally(await listed(api))
    assert (seen["total"]["cut"], seen["total"]["bad_call"], seen["total"]["failed"]) == (1, 1, 1)
    assert seen["slices"] == [seen["total"] | {"value": "g"}]
    assert [(each["value"], each["count"]) for each in seen["versions"]] == [("default", 2)]


@pytest.mark.parametrize("filters", [{}, {"metadata.env": "code", "cut": "false", "min_reward": "0.3"}])
async def test_each_figure_is_that_of_the_list_which_its_filter_gives(api, tmp_path, filters):
    insert(tmp_path / "data", training_run(120, per_step=10))
    seen = await overview(api, by="metadata.step", **filters)
    assert seen["total"] == tally(await listed(api, **filters))

    for flag in {"failed", "cut", "forked", "bad_call"} - filters.keys():
        assert len(await listed(api, **filters, **{flag: "true"})) == seen["total"][flag]
    for name, counted in (("reward", "rewarded"), ("tokens", "count"), ("sampled", "count")):
        assert sum(each["count"] for each in seen[name]) == seen["total"][counted] > 10
        await assert_bins_match(api, name, seen[name], **{k: v for k, v in filters.items() if k != f"min_{name}"})
    for field, name in (("slices", "metadata.step"), ("versions", "weight_version")):
        values = [each["value"] for each in seen[field]]
        assert values == sorted(values, key=int) and len(values) > 5
        for each in seen[field]:
            assert each == tally(await listed(api, **filters, **{name: each["value"]})) | {"value": each["value"]}


@pytest.mark.parametrize(
    "rewards",
    [[0.0], [-1.7e308, 1.7e308, 1.7e308, 0], [5e-324, 0], [0.3, 0.1 + 0.2], [-3, -2.5, 1e-9], [1e18, 1e18 + 128]],
)
async def test_any_rewards_have_bins(api, tmp_path, rewards):
    insert(tmp_path / "data", ({"reward": reward} for reward in rewards))
    bins = (await overview(api))["reward"]
    assert sum(each["count"] for each in bins) == len(rewards)
    await assert_bins_match(api, "reward", bins)


@pytest.mark.parametrize("key", ["step", "a.b[0]", "", 'say "x"', "back\\slash", "línea\n", "步", "' OR 1 --", "$"])
async def test_any_key_and_value_make_a_slice_that_its_filter_finds(api, key):
    values = [12, 12.0, "12", 2**64 - 1, 2**64 - 2, 0.1, 1e22, True, "", 'a"b\0', [1, {"x": 2}], None, "long" * 600]
    for value in values:
        await api.create(metadata={key: value, "nested": {key: 12}})
    await api.create(metadata={"nested": {key: None}})

    slices = (await overview(api, by=f"metadata.{key}"))["slices"]
    assert sorted(each["count"] for each in slices) == [1] * 8 + [3]
    for each in [*slices, {"value": "null", "count": 1}]:
        assert len(await listed(api, **{f"metadata.{key}": each["value"]})) == each["count"], each


async def test_only_the_highest_values_are_sliced(api, tmp_path):
    insert(tmp_path / "data", ({"metadata": {"task": n}} for n in range(1200)))
    slices = (await overview(api, by="metadata.task"))["slices"]
    assert [each["value"] for each in slices] == [str(n) for n in range(200, 1200)]


@pytest.mark.parametrize("order", ["newest", "reward_desc", "sampled", "sampled_desc"])
async def test_a_list_goes_on_from_the_cursor_of_any_rollout(api, tmp_path, order):
    insert(tmp_path / "data", training_run(40))
    page = await api.call("GET", "/rollouts", params={"order": order, "cursors": "true"})
    if "sampled" in order:
        lengths = [each["num_sampled"] for each in page["rollouts"]]
        assert lengths == sorted(lengths, reverse="desc" in order)
    assert len(page["cursors"]) == 40
    for at, cursor in enumerate(page["cursors"], start=1):
        assert await listed(api, order=order, after=cursor) == page["rollouts"][at:]


@pytest.mark.parametrize("query", ["by=step", "min_reward=nan", "max_reward=inf", "min_tokens=-1", "cut=maybe"])
async def test_a_bad_query_is_named(api, query):
    with refused(400, "invalid_request", query.partition("=")[0]):
        await api.call("GET", f"/overview?{query}")
