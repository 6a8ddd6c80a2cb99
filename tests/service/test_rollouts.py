"""Rollout options, budgets, finishing, listing, deleting and the export's options."""

import asyncio
import hashlib

import msgspec
import numpy as np
import pytest

from tests.support.fake_engine import Routing
from tests.support.media import data_url, image, image_part, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import eventually, routing_of
from turnbridge.wire.arrays import unpack
from turnbridge.wire.tokens import Export


async def test_a_rollout_is_named_for_its_replica_and_knows_its_urls(start):
    api = await start(replica="node-7", public_url="https://bridge.example/rl/")
    made = await api.call("POST", "/rollouts")
    assert made["id"].startswith("node-7_")
    assert made["anthropic_base_url"] == f"https://bridge.example/rl/rollouts/{made['id']}"
    assert made["base_url"] == made["anthropic_base_url"] + "/v1"


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool": []}, "tool"),
        ({"sampling": {"temprature": 1}}, "sampling.temprature"),
        ({"sampling": {"top_p": 0}}, "sampling.top_p"),
        ({"sampling": {"n": 2}}, "sampling.n"),
        ({"sampling": {"min_tokens": 9, "max_tokens": 3}}, "sampling.min_tokens"),
        ({"sampling": {"structured_outputs": {}}}, "sampling.structured_outputs"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"cache_salt": "a/b"}, "cache_salt"),
        ({"max_turns": 0}, "max_turns"),
    ],
)
async def test_bad_options_are_named(api, options, param):
    with refused(400, "invalid_request", param):
        await api.create(**options)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [user("Hi")]}, "parent"),
        ({"parent": None, "messages": []}, "messages"),
        ({"parent": None, "messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"parent": None, "messages": [{"role": "user", "contents": "Hi"}]}, "messages[0].content"),
        ({"parent": None, "messages": [user("Hi", {"type": "text", "text": 3})]}, "messages[0].content[1].text"),
    ],
)
async def test_bad_turns_are_named(api, body, param):
    with refused(400, "invalid_request", param):
        await api.call("POST", f"/rollouts/{await api.create()}/turns", body)


async def test_what_is_not_there_is_a_404(api):
    rollout, other = await api.create(), await api.create()
    with refused(404, "rollout_not_found"):
        await api.turn("r0_nothing", None, "Hi")
    with refused(404, "turn_not_found", "parent"):
        await api.turn(rollout, await api.turn(other, None, "Hi"), "Hi")
    with refused(404, "turn_not_found", "leaf"):
        await api.samples(rollout, leaf="turn_nothing")
    with refused(404, "route_not_found"):
        await api.call("GET", "/nothing")
    with refused(405, "method_not_allowed"):
        await api.call("PUT", "/rollouts")


async def test_a_turn_overrides_the_rollouts_sampling_key_by_key(api, engine):
    rollout = await api.create(sampling={"temperature": 0.7, "top_p": 0.9, "max_tokens": 10**6})
    turn = await api.turn(rollout, None, "Hi", temperature=0, top_k=None)
    room = engine.options.max_model_len - turn["usage"]["prompt_tokens"]
    assert turn["sampling"] == {"temperature": 0, "top_p": 0.9, "max_tokens": room}
    assert turn["sampling"].items() <= engine.completed[0].params.items()
    assert set(turn["temperatures"]) == {1.0}
    assert (await api.turn(rollout, None, "Hi", temperature=0.001))["temperatures"][-1] == 0.01


async def test_a_seed_differs_between_siblings_and_repeats_between_rollouts(api):
    async def seeds():
        rollout = await api.create(sampling={"seed": 7})
        roots = await asyncio.gather(*(api.turn(rollout, None, "Hi") for _ in range(3)))
        roots.sort(key=lambda turn: turn["sampling"]["seed"])
        children = [await api.turn(rollout, root, "More") for root in roots]
        assert (await api.turn(rollout, None, "Hi", seed=7))["sampling"]["seed"] == 7
        return [turn["sampling"]["seed"] for turn in roots + children]

    first = await seeds()
    assert len(set(first)) == 6
    assert await seeds() == first


async def test_options_and_trace_context_reach_the_engine(start, engine):
    engine.options.adapters = ["lora-1"]
    api = await start()
    rollout = await api.create(adapter="lora-1", cache_salt="salt", priority=-3)
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    await api.turn(rollout, None, "Hi", headers={"traceparent": trace})
    sent = engine.completed[0]
    assert {"model": "lora-1", "cache_salt": "salt", "priority": -3}.items() <= sent.request.items()
    assert {"traceparent": trace, "x-session-id": rollout}.items() <= sent.headers.items()
    assert "x-data-parallel-rank" not in sent.headers
    assert (await api.samples(rollout))[0]["adapter"] == "lora-1"
    with refused(400, "invalid_request", "adapter"):
        await api.turn(await api.create(adapter="gone"), None, "Hi")


async def test_each_rollout_or_group_keeps_to_one_rank(start, engine):
    engine.options.ranks = 4
    api = await start()

    async def ranks(**options):
        rollout, first = await api.create(**options), len(engine.completed)
        await api.turn(rollout, await api.turn(rollout, None, "Hi"), "More")
        return {exchange.headers["x-data-parallel-rank"] for exchange in engine.completed[first:]}

    spread = [await ranks(group=f"prompt {number}") for number in range(24)]
    assert set.union(*spread) == {"0", "1", "2", "3"}
    assert [await ranks(group="prompt 0") for _ in range(4)] == [spread[0]] * 4
    assert len(await ranks()) == 1


async def test_a_reply_under_a_grammar_trains_only_on_request(api):
    grammar = {"grammar": "root ::= Token(9707) Token(151645)"}
    for opts_in in (False, True):
        rollout = await api.create(train_constrained=opts_in)
        turn = await api.turn(rollout, None, "Hi", structured_outputs=grammar)
        assert sum(turn["sampled"]) == 2
        assert sum(turn["mask"]) == sum((await api.samples(rollout))[0]["mask"]) == 2 * opts_in


async def test_max_turns_counts_turns_in_flight(api, engine):
    rollout = await api.create(max_turns=2)
    root = await api.turn(rollout, None, "Hi")
    engine.hold()
    running = asyncio.create_task(api.turn(rollout, root, "More"))
    await engine.until_held(1)
    with refused(409, "budget_exceeded"):
        await api.turn(rollout, root, "More")
    engine.release()
    await running


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
@pytest.mark.parametrize("sampling", [{}, {"presence_penalty": 0.5}])
async def test_max_context_tokens_counts_expanded_tokens(api, engine, how, sampling):
    engine.options.media_tokens, engine.options.reply_tokens = 30, 100
    rollout = await api.create(max_context_tokens=50, sampling=sampling)
    turn = await getattr(api, how)(rollout, None, [user(image_part(image()))])
    assert (len(turn["token_ids"]), turn["finish_reason"]) == (50, "length")
    assert_exact(turn, engine.completed[-1], engine)
    with refused(409, "budget_exceeded"):
        await api.turn(rollout, turn, "More")
    with refused(409, "budget_exceeded"):
        await getattr(api, how)(rollout, None, [user(image_part(image()), image_part(image()))])


async def test_a_full_context_is_named_before_and_after_expansion(start, engine):
    engine.options.max_model_len, engine.options.media_tokens = 64, 100
    api = await start()
    rollout = await api.create()
    for take in (api.turn, api.streamed_turn):
        for messages in ("word " * 60, [user(image_part(image()))]):
            with refused(400, "context_length_exceeded"):
                await take(rollout, None, messages)


async def test_finish_cancels_turns_and_makes_exports_repeat(api, engine):
    rollout = await api.create(metadata={"task": 1, "env": "a"})
    root = await api.turn(rollout, None, "Hi")
    engine.hold()
    running = asyncio.create_task(api.turn(rollout, root, "More"))
    await engine.until_held(1)
    summary = await api.finish(rollout, reward=0.5, metadata={"env": "b"})
    with refused(409, "rollout_finished"):
        await running
    with refused(409, "rollout_finished"):
        await api.turn(rollout, root, "More")
    await engine.until(lambda: engine.exchanges[-1].client_left)
    (sample,) = await api.samples(rollout)
    assert (summary["finished"], sample["reward"], sample["metadata"]) == (True, 0.5, {"task": 1, "env": "b"})
    await api.finish(rollout)
    assert await api.samples(rollout) == [sample]


async def test_delete_cancels_turns_keyed_or_not_and_nothing_comes_back(api, engine):
    rollout = await api.create()
    engine.hold()
    keys = ({}, {"Idempotency-Key": "k"})
    running = [asyncio.create_task(api.turn(rollout, None, "Hi", headers=headers)) for headers in keys]
    await engine.until_held(2)
    await api.delete(rollout)
    engine.release()
    for waited in (*running, api.tree(rollout), api.delete(rollout), api.turn(rollout, None, "Hi", headers=keys[1])):
        with refused(404, "rollout_not_found"):
            await waited
    assert (await api.call("GET", "/rollouts"))["rollouts"] == []


async def test_idle_rollouts_expire_only_under_idle_ttl_and_never_mid_turn(start, engine):
    api = await start(idle_ttl=0.5)
    engine.hold()
    busy = await api.create()
    running = asyncio.create_task(api.turn(busy, None, "Hi"))
    await engine.until_held(1)
    await api.create()

    async def one_expired():
        return await api.metric("expired_rollouts_total") == 1

    await eventually(one_expired)
    assert [each["id"] for each in (await api.call("GET", "/rollouts"))["rollouts"]] == [busy]
    engine.release()
    await running


async def test_the_list_pages_and_filters(api):
    ids = [await api.create(group=f"g{n % 2}", metadata={"step": n // 2, "ok": n < 1, "a.b": "x"}) for n in range(5)]
    await api.finish(ids[3])

    async def listed(**query):
        page = await api.call("GET", "/rollouts", params=query | {"limit": 2})
        rest = await listed(**query | {"after": page["next"]}) if page["next"] else []
        return [ids.index(each["id"]) for each in page["rollouts"]] + rest

    assert await listed() == await listed(**{"metadata.a.b": "x"}) == [0, 1, 2, 3, 4]
    assert await listed(order="newest") == [4, 3, 2, 1, 0]
    assert await listed(group="g1") == [1, 3]
    assert await listed(finished="true") == [3]
    assert await listed(**{"metadata.step": 1, "metadata.ok": "false"}) == [2, 3]
    assert await listed(**{"metadata.ok": "true"}) == [0]
    for query in ({"limit": 0}, {"after": "x"}, {"metdata.step": 1}):
        with refused(400, "invalid_request", *query):
            await api.call("GET", "/rollouts", params=query)


@pytest.fixture
async def forked(api, engine):
    """A root with an image and a tool call, and two leaves."""
    rollout = await api.create(tools=[WEATHER])
    engine.script(WEATHER_CALL, "Rain.", "Sun.")
    root = await api.turn(rollout, None, [user("See", image_part(image()))])
    result = {"role": "tool", "content": "wet", "tool_call_id": root["message"]["tool_calls"][0]["id"]}
    return rollout, root, [await api.turn(rollout, root, [result]) for _ in range(2)], result


async def test_leaf_picks_branches_and_each_export_trains_shared_tokens_once(api, forked):
    rollout, root, leaves, _ = forked
    (alone,) = await api.samples(rollout, leaf=leaves[1]["id"])
    assert alone["mask"] == root["mask"] + leaves[1]["mask"]
    assert await api.samples(rollout, leaf=[leaf["id"] for leaf in leaves * 2]) == await api.samples(rollout)
    (bare,) = await api.samples(rollout, leaf=root["id"], routed_experts="false")
    assert (bare["token_ids"], bare["routed_experts"]) == (root["token_ids"], None)


async def test_messages_and_the_media_table(api, forked):
    rollout, root, leaves, result = forked
    sample, _ = await api.samples(rollout, messages="true")
    call = {key: value for key, value in root["message"].items() if value}
    assert sample["messages"] == [user("See", image_part(image())), call, result, leaves[0]["message"]]
    assert sample["tools"] == [WEATHER]

    export = await api.call("GET", f"/rollouts/{rollout}/samples?media=table&messages=true")
    key = hashlib.sha256(image()).hexdigest()
    assert export["media"] == {key: data_url(image(), "image/png")}
    assert "base64" not in str(export["samples"])
    assert export["samples"][1]["messages"][0]["content"][1]["image_url"] == {"url": f"sha256:{key}"}


@pytest.mark.parametrize("media", ["inline", "table"])
async def test_messagepack_holds_the_same_as_raw_arrays(api, forked, media):
    for rollout, count in ((forked[0], 2), (await api.create(), 0)):
        path = f"/rollouts/{rollout}/samples?media={media}"
        async with api.http.get(path, headers={"Accept": "application/msgpack"}) as response:
            body = await response.read()
        packed, plain = (
            msgspec.msgpack.decode(body, type=Export, dec_hook=unpack, strict=False),
            await api.call("GET", path),
        )
        for sample, same in zip(msgspec.msgpack.decode(body)["samples"], plain["samples"], strict=True):
            assert sample["mm_token_type_id_map"] == same["mm_token_type_id_map"] != {}  # keys are text in both
        assert len(packed.samples) == count
        assert packed.media == plain.get("media")
        for sample, same in zip(packed.samples, plain["samples"], strict=True):
            assert (sample.token_ids.dtype, sample.mask.dtype) == (np.int32, np.bool_)
            assert sample.routed_experts.data == routing_of(same).tobytes()
            assert msgspec.json.decode(sample.to_json()) == same


async def test_head_on_an_export_sends_no_body(api, forked):
    reader, writer = await asyncio.open_connection(*api.url.removeprefix("http://").split(":"))
    writer.write(
        f"HEAD /rollouts/{forked[0]}/samples HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
    )
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert (b" 200 " in head, body) == (True, b"")


async def test_a_measuring_token_is_never_kept_where_the_reply_would_be_sampled_again(api, engine):
    """Otherwise the first token would have two chances to be the stop token."""
    rollout = await api.create(max_context_tokens=500, sampling={"frequency_penalty": 0.5})
    engine.script("", "A red square.")
    turn = await api.turn(rollout, None, [user(image_part(image()))])
    assert turn["message"]["content"] == "A red square."
    assert_exact(turn, engine.completed[-1], engine)


async def test_the_tree_has_no_token_arrays(api, forked):
    rollout, root, leaves, _ = forked
    tree = await api.tree(rollout)
    assert [(turn["id"], turn["parent"]) for turn in tree["turns"]] == [(t["id"], t["parent"]) for t in (root, *leaves)]
    assert (tree["num_turns"], tree["options"]) == (3, {"tools": [WEATHER]})
    assert "token_ids" not in str(tree) and "base64" not in str(tree)


async def test_integers_beyond_64_bits_are_kept(api):
    wide = 2**70
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "maxProperties": wide}}}
    rollout = await api.create(tools=[tool], metadata={"uuid": wide})
    await api.turn(rollout, None, "Hi", logit_bias={"5": 1}, headers={"Idempotency-Key": "k"})
    (sample,) = await api.samples(rollout, messages="true")
    assert (sample["tools"], sample["metadata"]) == ([tool], {"uuid": wide})
    async with api.http.get(f"/rollouts/{rollout}/samples", headers={"Accept": "application/msgpack"}) as response:
        assert msgspec.msgpack.decode(await response.read())["samples"][0]["metadata"] == {"uuid": str(wide)}


async def test_a_large_export_of_rows_that_are_no_multiple_of_three_bytes(start, engine):
    engine.options.routing = Routing(61, 8, 256)
    api = await start()
    rollout, turn = await api.create(), None
    for count in (1500, 1, 1001, 2, 700):
        turn = await api.turn(rollout, turn, "word " * count)
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_metadata_filter_finds_any_value_exactly(api):
    values = [0.00003, 2 / 3, 2**63 + 1, 2**63 + 2, 1e300, 1, "1", "0.00003", True, None, [1, {"a": 2}], 'é"\\']
    ids = [await api.create(metadata={"x": value, "y": {"x": 7}}) for value in values]
    for text, found in [
        *[("0.00003", [0, 7]), ("3e-05", [0]), (repr(2 / 3), [1]), (str(2**63 + 1), [2]), ("1e300", [4])],
        *[("1", [5, 6]), ("1.0", [5]), ("true", [8]), ("null", [9]), ('[1, {"a": 2}]', [10]), ('é"\\', [11])],
        *[("7", []), ("0.6666", []), ('"1"', []), ("1e999", []), ("9" * 400, [])],
    ]:
        page = await api.call("GET", "/rollouts", params={"metadata.x": text})
        assert [rollout["id"] for rollout in page["rollouts"]] == [ids[at] for at in found], text
