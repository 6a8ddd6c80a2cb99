"""Plays a verifiers environment through turnbridge, and prints what a trainer would take from each trace.

usage: python examples/verifiers/traces.py URL TASKSET [HARNESS]
"""

import asyncio
import sys

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from turnbridge.trainers.verifiers import client_config, install


async def main(url, taskset, harness="null"):
    install()
    agent = {"harness": {"id": harness}, "runtime": {"type": "subprocess"}}
    env = load_environment(resolve_env_config({"taskset": {"id": taskset}, "agent": agent}))
    context = vf.ModelContext("policy", client_config(url), vf.Sampling(max_tokens=8))
    async with env.serving():
        episodes = await asyncio.gather(*(env.run_episode(task, context) for task in env.taskset.take(2)))
    for trace in (trace for episode in episodes for trace in episode.traces):
        if not trace.ok:
            sys.exit(f"the trace failed: {trace.errors}")
        for branch in trace.branches:
            routing = None if branch.routed_experts is None else branch.routed_experts.shape
            print(
                f"reward {trace.reward}: {len(branch.token_ids)} tokens, {sum(branch.sampled_mask)} sampled,",
                f"{sum(branch.mm_token_type_ids or ())} of images, routing {routing}",
            )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
