"""`turnbridge audit`, with a fake engine that can be made to disagree."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from tests.support import media
from tests.support.fake_engine import Abort, Drop, Mutate, Routing, Status
from tests.support.served import refused
from turnbridge import errors
from turnbridge.cli import app
from turnbridge.client import AsyncClient, user


@pytest.fixture
async def rollout(client, engine):
    """Two turns, with one image twice."""
    engine.script("one two", "three four five")
    made = await client.create()
    for text in ("First", "Second"):
        await made.turn(user(text, media.image()))
    return made


@pytest.fixture
def command(api):
    return lambda *args: asyncio.to_thread(CliRunner().invoke, app, ["audit", "--url", api.url, *args])


def shift_logprob(position, by):
    def change(reply):
        (entry,) = reply["prompt_logprobs"][position].values()
        entry["logprob"] += by

    return Mutate(change)


async def test_an_honest_engine_agrees_in_one_uncached_pass(rollout, engine, command):
    before, (sample,) = await rollout.tree(), await rollout.samples()
    (found,) = (await rollout.audit()).samples
    assert (found.mismatch, found.stale_logprobs, found.unscored) == (None, None, {})
    assert (found.num_tokens, found.num_sampled) == (len(sample.token_ids), 7)
    assert (found.logprobs.num_tokens, found.logprobs.max) == (7, 0)
    assert (found.routing.num_rows, found.routing.rows) == (found.num_tokens - 1, 1)
    *turns, replay = engine.exchanges
    assert len(turns) == 2 and replay.prompt == sample.token_ids.tolist()
    assert all(part["url"] and part["uuid"] != turns[0].parts[0]["uuid"] for part in replay.parts)
    assert await rollout.tree() == before

    result = await command(rollout.id, "--max-gap", "0")
    assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in ("tokens    match", "unchanged", "over 7 tokens", "100.00% of"))


async def test_an_engine_that_expands_images_differently_fails_the_command(rollout, engine, command):
    (sample,) = await rollout.samples()
    engine.options.media_tokens = sample.media[0].length + 1
    result = await command(rollout.id, "--json")
    (found,) = json.loads(result.stdout)["samples"]
    at = sample.media[0].offset + sample.media[0].length
    stored, pad = sample.token_ids[at], sample.token_ids[at - 1]
    assert found["mismatch"] == {"position": at, "turn": sample.turns[0], "stored": stored, "engine": pad}
    assert (result.exit_code, found["logprobs"], found["routing"]) == (1, None, None)
    assert f"MISMATCH at {at}" in (await command(rollout.id)).stdout


@pytest.mark.parametrize("is_longer", [True, False])
async def test_a_prompt_of_another_length_is_a_mismatch(rollout, engine, is_longer):
    engine.fail(
        Mutate(
            lambda reply: reply.update(prompt_token_ids=[*reply["prompt_token_ids"], 7][: None if is_longer else -2])
        )
    )
    (found,) = (await rollout.audit()).samples
    assert (found.mismatch.position, found.mismatch.turn) == (found.num_tokens - (not is_longer), found.leaf)
    assert (found.mismatch.stored if is_longer else found.mismatch.engine) is None


async def test_a_logprob_gap_is_located_and_fails_only_on_request(rollout, engine, command):
    (sample,) = await rollout.samples()
    at = sample.prompt_length + 1
    engine.fail(*[shift_logprob(at, -0.7)] * 3, shift_logprob(1, -5))
    gap = (await rollout.audit()).samples[0].logprobs
    assert (gap.position, gap.max, gap.mean) == (at, pytest.approx(0.7), pytest.approx(0.1))
    flags = ((), ("--max-gap", "0.5"), ("--max-gap", "0.5"))  # the last shift is at a token that was not sampled
    assert [(await command(rollout.id, *each)).exit_code for each in flags] == [0, 1, 0]


async def test_routing_is_compared_as_sets_row_by_row(rollout, engine, monkeypatch):
    honest = Routing.rows

    def rows(self, start, token_ids):
        changed = honest(self, start, token_ids)[:, :, ::-1].copy()
        changed[:4, 0, 0] = 200
        return changed

    monkeypatch.setattr(Routing, "rows", rows)
    found = (await rollout.audit()).samples[0].routing
    assert (found.rows, found.layers) == pytest.approx((1 - 4 / found.num_rows, 1 - 4 / found.num_rows / 3))
    engine.options.routing = Routing(layers=4)
    assert (await rollout.audit()).samples[0].routing.layers == 0


async def test_tokens_of_other_weights_are_reported_apart(rollout, engine, command):
    engine.set_weight_version("1")
    assert (await command(rollout.id, "--max-gap", "1")).exit_code == 2
    engine.script("six")
    await rollout.turn("Third")
    engine.fail(*[shift_logprob((await rollout.samples())[0].prompt_length, -3)] * 2)
    (found,) = (await rollout.audit()).samples
    assert (found.sampled_versions, found.engine_version) == (["default", "1"], "1")
    assert (found.logprobs.num_tokens, found.logprobs.max, found.stale_logprobs.num_tokens) == (2, 0, 7)
    result = await command(rollout.id, "--max-gap", "0")
    assert result.exit_code == 0 and "moved from 'default', '1' to '1'" in result.stdout


@pytest.mark.parametrize(
    ("mode", "unscored"),
    [("processed_logprobs", {"temperature, top_p": 1, "structured_outputs": 1}), ("raw_logprobs", {})],
)
async def test_logprobs_that_sampling_shaped_are_left_out(start, engine, mode, unscored):
    engine.options.logprobs_mode = mode
    rollout = await AsyncClient((await start(logprobs_mode=mode)).url).create(sampling={"max_tokens": 1})
    grammar = {"structured_outputs": {"grammar": "root ::= Token(9)"}}
    for sampling in ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 0, "top_k": 5}, {"top_p": 1}, grammar):
        await rollout.turn("Go", **sampling)
    (found,) = (await rollout.audit()).samples
    assert (found.unscored, found.logprobs.num_tokens, found.logprobs.max) == (unscored, 4 - len(unscored), 0)


async def test_a_branch_that_fills_the_context(start, engine):
    engine.options.max_model_len = 64
    rollout = await AsyncClient((await start()).url).create()
    engine.script("word " * 100)
    await rollout.turn(user("Go", media.image()))
    (found,) = (await rollout.audit()).samples
    assert (found.num_tokens, found.mismatch, found.unscored) == (64, None, {"no prompt logprob": 1})
    assert (found.routing.num_rows, found.routing.rows) == (63, 1)


async def test_an_engine_that_reports_less(rollout, engine, command):
    def strip(reply):
        reply["prompt_logprobs"] = reply["choices"][0]["weight_versions"] = None

    engine.options.routing = None
    engine.fail(Mutate(strip))
    result = await command(rollout.id)
    assert result.exit_code == 0 and "routing" not in result.stdout
    assert "unknown" in result.stdout and "7 tokens not compared (no prompt logprob)" in result.stdout


async def test_it_outlasts_a_pause_and_names_a_refusal(rollout, engine):
    engine.fail(Abort(), Status(503), Drop())
    assert (await rollout.audit()).tokens_match
    engine.fail(Status(403))
    with pytest.raises(errors.EngineError, match="403"):
        await rollout.audit()


async def test_branches_and_adapters(client, engine):
    engine.options.adapters = ["lora"]
    rollout = await client.create(adapter="lora")
    root, left, right = await rollout.turn("a"), await rollout.turn("b"), await rollout.turn("c", None)
    assert [found.leaf for found in (await rollout.audit()).samples] == [left.id, right.id]
    assert [found.leaf for found in (await rollout.audit(root)).samples] == [root.id]
    assert engine.exchanges[-1].request["model"] == "lora"


async def test_nothing_to_audit_exits_with_2(client, rollout, command):
    empty = await client.create()
    cases = {"no samples": [empty.id], "no rollout": ["r0_0"], "no turn": [rollout.id, "--leaf", "x"]}
    for message, args in (cases | {"not the URL": [rollout.id, "--url", "ftp://x"]}).items():
        result = await command(*args)
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


async def test_a_rollouts_own_key_cannot_audit(start):
    api = await start(api_key="operator")
    rollout = await AsyncClient(api.url, "operator").create()
    with refused(401, "unauthorized"):
        await api.call("POST", f"/rollouts/{rollout.id}/audit", headers={"Authorization": f"Bearer {rollout.api_key}"})
