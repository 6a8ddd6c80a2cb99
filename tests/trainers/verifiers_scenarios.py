"""The verifiers plug-in under real verifiers. It runs in that environment, for test_verifiers.py.

usage: verifiers_scenarios.py ON_VLLM OF_SMOLVLM ON_THE_FAKE FAKE_ENGINE VIDEO_FILE [SCENARIO...]

The first three are the URLs of services.
"""

import asyncio
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

import aiohttp
import numpy as np
import verifiers.v1 as vf
import verifiers_tiles as tiles
from scenarios import run_all
from verifiers.v1.clients import EvalClient
from verifiers.v1.interception import server as interception
from verifiers.v1.serve.client import EnvClient
from verifiers.v1.serve.server import EnvServer
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from turnbridge.client import AsyncClient, user, video_part
from turnbridge.trainers import play
from turnbridge.trainers import verifiers as plug_in
from turnbridge.trainers.verifiers import EnvironmentEpisode, client_config, install

REAL, WRAPPING, FAKE, FAKE_ENGINE, VIDEO, *ONLY = sys.argv[1:]
LOOK = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
SHORT = {"sampling": {"max_tokens": 4, "ignore_eos": True, "seed": 1}}


def text_task(prompt):
    return tiles.TilesTask(vf.TaskData(idx=0, prompt=prompt), vf.TaskConfig())


def scripted(script):
    tiles.SCRIPTS[script.__qualname__] = script
    return text_task(script.__qualname__)


async def fake_replies(*texts):
    async with aiohttp.request("POST", f"{FAKE_ENGINE}/fake/script", json=list(texts), raise_for_status=True):
        pass


async def traced(url, task=None, config=tiles.CONFIG, **sampling):
    """The trace of one episode, and the service's own samples of it."""
    install(keep=True, sampling={"seed": 1})
    env = load_environment(resolve_env_config(config))
    context = vf.ModelContext("policy", client_config(url), vf.Sampling(**sampling))
    async with env.serving():
        (trace,) = (await env.run_episode(task or next(iter(env.taskset)), context)).traces
    async with AsyncClient(url) as client:
        return trace, await (await client.rollout(trace.info["turnbridge"]["rollout"])).samples()


def assert_equal(trace, samples):
    assert trace.ok, trace.errors
    for branch, sample in zip(trace.branches, samples, strict=True):
        logical = sample.token_ids if sample.renderer_token_ids is None else sample.renderer_token_ids
        assert branch.token_ids == sample.token_ids.tolist()
        assert [id for node in branch.nodes for id in node.logical_ids] == logical.tolist()
        # A trace marks a shared reply in each of its branches, and leaves it to the trainer to count it once.
        in_loss = sample.sampled.copy()
        for span in sample.turn_spans:
            in_loss[span.first_sampled : span.end] = not span.constrained
        assert branch.sampled_mask == in_loss.tolist()
        assert branch.logprobs == (sample.logprobs * in_loss).tolist()
        is_content = sample.is_content & (in_loss | ~sample.sampled)
        assert [flag for node in branch.nodes for flag in node.is_content] == is_content.tolist()
        types = sample.mm_token_type_ids
        assert branch.mm_token_type_ids == (None if types is None else types.tolist())
        assert np.array_equal(branch.routed_experts[:-1], sample.routed_experts.array)
        if kept := sample.sampling_mask:
            assert branch.sampling_mask.ids.tolist() == kept.ids.tolist()
            assert branch.sampling_mask.counts[sample.sampled].tolist() == kept.counts.tolist()
        assert sample.reward == trace.reward


async def check_a_trace_with_images_equals_the_sample():
    trace, samples = await traced(REAL, max_tokens=5, temperature=0.7)
    assert_equal(trace, samples)
    (sample,) = samples
    assert (len(sample.media), len(sample.turns), sample.reward) == (2, 2, 0.2)
    assert len(sample.renderer_token_ids) < len(sample.token_ids)
    assert set(sample.temperatures[sample.mask]) == {0.7}  # the harness asks for 0.1
    assert trace.info["turnbridge"]["weight_versions"] == [sample.weight_versions[0].version]


async def check_other_spellings_of_an_image():
    trace, samples = await traced(WRAPPING, max_tokens=5)
    assert_equal(trace, samples)
    assert samples[0].mm_token_type_ids[samples[0].media[0].offset] == 0  # a wrapper token

    # As if the placeholder were not the token of the embeddings.
    real = plug_in.turn_tokens
    with patch.object(plug_in, "turn_tokens", lambda history, turn, _, pending: real(history, turn, {1: 1}, pending)):
        trace, (sample,) = await traced(REAL, max_tokens=5)
    assert [id for node in trace.nodes for id in node.logical_ids] == sample.token_ids.tolist()


async def check_a_parent_that_the_client_never_saw():
    real = plug_in._Session.tokens_of

    def forgetful(session, *arguments):
        session._turns.clear()
        return real(session, *arguments)

    with patch.object(plug_in._Session, "tokens_of", forgetful):
        assert_equal(*await traced(REAL, max_tokens=5))


async def check_an_edit_that_only_the_service_forgives():
    async def script(post):
        await post(messages=[user("Hello")])
        await post(messages=[user("Hello"), {"role": "assistant", "content": "Good day."}, user("Bye")])

    await fake_replies("Good day.\n", "Bye.")
    trace, (sample,) = await traced(FAKE, scripted(script), top_k=9)
    first, second = trace.branches
    assert second.token_ids == sample.token_ids.tolist()
    assert np.array_equal(second.routed_experts[:-1], sample.routed_experts.array)
    trained = [*np.flatnonzero(first.sampled_mask), *np.flatnonzero(second.sampled_mask)]
    assert trained == np.flatnonzero(sample.mask).tolist()


async def check_a_trace_from_an_env_server():
    """prime-rl gets its traces this way: the config goes over a socket, and the trace comes back in pieces."""
    install(keep=True)
    server = EnvServer(resolve_env_config(tiles.CONFIG), "tcp://127.0.0.1:0")
    serving, client = asyncio.create_task(server.run()), EnvClient(server.address)
    try:
        task = next(iter(server.env.taskset)).data.model_dump(mode="json")
        (trace,) = (await client.run(client_config(REAL), "policy", vf.Sampling(max_tokens=5), task)).traces
    finally:
        await client.close()
        serving.cancel()
        await asyncio.wait([serving])
    async with AsyncClient(REAL) as bridge:
        (sample,) = await (await bridge.rollout(trace.info["turnbridge"]["rollout"])).samples()
    (branch,) = trace.branches
    assert (branch.token_ids, branch.sampled_mask) == (sample.token_ids.tolist(), sample.mask.tolist())
    assert (branch.logprobs, branch.mm_token_type_ids) == (sample.logprobs.tolist(), sample.mm_token_type_ids.tolist())
    assert np.array_equal(branch.routed_experts[:-1], sample.routed_experts.array)


async def check_forks_and_a_constrained_reply():
    async def script(post):
        async def ask(*messages, **fields):
            return [*messages, (await post(messages=messages, **fields))["choices"][0]["message"]]

        first = await ask({"role": "system", "content": "Be brief."}, user("Hello"))
        await ask(*first, user("One way"))
        forced = await ask(*first, user("Another way"), structured_outputs={"choice": ["yes", "no"]})
        await ask(*forced, user("Why?"))
        await ask(*first[:2], {"role": "assistant", "content": "An edited reply"}, user("Go on"))

    trace, samples = await traced(REAL, scripted(script), max_tokens=5)
    assert_equal(trace, samples)
    assert [[span.constrained for span in sample.turn_spans] for sample in samples] == [
        [False, False],
        [False, True, False],
        [False],
    ]
    assert [sum(node.is_content) for node in trace.nodes[:2]] == [3, 1]  # each text has its own tokens


async def check_calls_at_the_same_time_share_a_rollout():
    async def script(post):
        await asyncio.gather(*(post(messages=[user("Same")]) for _ in range(3)))

    trace, samples = await traced(REAL, scripted(script), max_tokens=5)
    assert trace.ok and len(samples) == 3
    assert sorted(each.token_ids for each in trace.branches) == sorted(each.token_ids.tolist() for each in samples)


async def check_a_tool_call_and_sampling_masks_in_each_dialect():
    async def chat(post):
        asked = {"messages": [user("Look")], "tools": [{"type": "function", "function": LOOK}]}
        reply = (await post(**asked))["choices"][0]
        assert "turn" not in reply
        result = {"role": "tool", "tool_call_id": reply["message"]["tool_calls"][0]["id"], "content": "A wall"}
        await post(**asked | {"messages": [*asked["messages"], reply["message"], result]})

    async def messages(post):
        tools = [{"name": "look", "description": "Looks.", "input_schema": LOOK["parameters"]}]
        blocks = (await post("messages", messages=[user("Look")], tools=tools, max_tokens=99))["content"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "A wall"}
        history = [user("Look"), {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        await post("messages", messages=history, tools=tools, max_tokens=99, stream=True)

    async def responses(post):
        tools = [{"type": "function", **LOOK}]
        items = (await post("responses", input=[user("Look")], tools=tools))["output"]
        result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "A wall"}
        await post("responses", input=[user("Look"), *items, result], tools=tools, stream=True)

    for script in (chat, messages, responses):
        await fake_replies(CALL, "It is a wall.")
        trace, samples = await traced(FAKE, scripted(script), top_k=9, min_tokens=1)
        assert_equal(trace, samples)
        assert [len(sample.turns) for sample in samples] == [2] and samples[0].sampling_mask
        assert [node.message.role for node in trace.nodes] == ["user", "assistant", "tool", "assistant"]


async def check_a_refusal_reaches_the_harness_and_fails_the_rollout():
    refusals = []

    async def script(post):
        await post(messages=[user("Hello")])
        for message in (user("word " * 5000), user(video_part(Path(VIDEO)))):
            refusals.append(await failure_of(post(messages=[message])))
        raise RuntimeError("the harness gives up")

    trace, _ = await traced(REAL, scripted(script), max_tokens=2)
    assert [each[:3] for each in refusals] == ["400", "400"]
    assert "maximum context length" in refusals[0] and "cannot hold video" in refusals[1], refusals
    async with AsyncClient(REAL) as client:
        (summary,) = [each async for each in client.rollouts(metadata={"trace": trace.id})]
    assert summary.failed and not trace.ok


async def check_a_rollout_is_deleted_when_its_trace_is_complete():
    install(metadata={"run": "swept"})
    env, counts = load_environment(resolve_env_config(tiles.CONFIG)), []
    async with env.serving(), AsyncClient(REAL) as client:

        async def count():
            return len([each async for each in client.rollouts(metadata={"run": "swept"})])

        async def script(post):
            await post(messages=[user("Hello")])
            await asyncio.sleep(1.5)  # longer than between two sweeps
            counts.append(await count())

        config = client_config(f"{REAL}/v1")
        episode = await env.run_episode(scripted(script), vf.ModelContext("policy", config, vf.Sampling(max_tokens=2)))
        assert episode.ok and counts == [1]
        async with asyncio.timeout(60):
            while await count():
                await asyncio.sleep(0.1)


async def check_other_configs_get_the_clients_of_verifiers():
    install()
    client = interception.resolve_client(vf.EvalClientConfig(base_url=REAL, api_key_var="TURNBRIDGE_API_KEY"))
    assert isinstance(client, EvalClient)
    await client.close()


async def played(episode, rows):
    async with AsyncClient(REAL) as client:
        before = [each.id async for each in client.rollouts()]
        try:
            return await asyncio.gather(*(play(client, episode, row, SHORT) for row in rows))
        finally:
            assert [each.id async for each in client.rollouts()] == before


async def failure_of(work):
    try:
        await work
    except (RuntimeError, ValueError) as error:
        return str(error)
    raise AssertionError("nothing was raised")


async def check_an_environment_as_the_episode():
    episode = EnvironmentEpisode(tiles.CONFIG)
    rows = episode.rows(2)
    # A trainer may use a new event loop for each step, or another process.
    for each in (episode, episode, pickle.loads(pickle.dumps(episode))):
        (first,), (second,) = await asyncio.to_thread(asyncio.run, played(each, rows))
        assert (first.reward, second.reward) == (0.2, 1.2)
        assert [image.getpixel((0, 0)) for image in second.images()] == [(0, 128, 0), (0, 0, 255)]
        assert set(second.temperatures) == {1.0} and second.mask.sum() == 8


async def check_a_simulated_user_is_not_trained():
    seat = {"harness": {"id": tiles.__name__}, "runtime": {"type": "subprocess"}}
    config = {"id": "user-sim", "taskset": {"id": tiles.__name__}, "assistant": seat, "user": seat | {"max_turns": 2}}
    episode = EnvironmentEpisode(config)
    ((sample,),) = await played(episode, episode.rows([text_task("Ask for a colour.")]))
    assert (len(sample.turns), sample.reward) == (2, 0.2)


async def check_traces_with_different_rewards_need_a_rule():
    num_runs = 0

    async def script(post):
        nonlocal num_runs
        num_runs += 1
        for _ in range(1 + num_runs % 2):
            await post(messages=[user("Hello")])

    config = tiles.CONFIG | {"id": "best-of-n", "n": 2}
    episode = EnvironmentEpisode(config)
    rows = episode.rows([scripted(script)])
    assert "[0.1, 0.2]" in await failure_of(played(episode, rows))
    best = EnvironmentEpisode(config, reward=lambda episode: max(trace.reward for trace in episode.traces))
    (samples,) = await played(best, rows)
    assert [sample.reward for sample in samples] == [0.2] * 3


async def check_a_failed_or_retried_episode_has_no_reward():
    num_runs = 0

    async def script(post):
        nonlocal num_runs
        num_runs += 1
        await post(messages=[user("Hello")])
        if num_runs < 3:
            raise RuntimeError("the harness broke")

    episode = EnvironmentEpisode(tiles.CONFIG)
    rows = episode.rows([scripted(script)])
    assert "the harness broke" in await failure_of(played(episode, rows))
    agent = tiles.CONFIG["agent"] | {"retries": {"max_retries": 1}}
    retrying = EnvironmentEpisode(tiles.CONFIG | {"id": "single-agent", "agent": agent})
    assert "retried an agent" in await failure_of(played(retrying, rows))


if __name__ == "__main__":
    run_all(globals(), ONLY)
