"""Runs an agent loop in verl's own v1 worker, with no Ray cluster or GPU, and prints the rows to train on.

usage: python examples/verl/without_ray.py MODEL ENGINE_URL

Two things are stood in for. verl's vLLM server becomes calls to a running vLLM, and its TransferQueue becomes a dict.
"""

import asyncio
import base64
import io
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import aiohttp
import numpy as np
from hydra import compose, initialize_config_module
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from turnbridge.client import image_part


def configure(model, *overrides):
    """verl's own defaults, and then what a run with turnbridge adds to its command line."""
    rollout = {
        "name": "vllm",
        "agent.agent_loop_config_path": Path(__file__).with_name("agent_loop.yaml"),
        "agent.default_agent_loop": "turnbridge",
        "calculate_log_probs": True,
        "enable_rollout_routing_replay": True,
        "n": 2,
    }
    flags = [f"actor_rollout_ref.rollout.{key}={value}" for key, value in rollout.items()]
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"actor_rollout_ref.model.path={model}", *flags, *overrides])


class Server:
    """Answers as verl's `vLLMHttpServer.generate` does: with no prompt, and `completed` for both a stop and a cut."""

    def __init__(self, url):
        self.url = url
        self.global_steps = 0

    async def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None, priority=0):
        urls = [image_part(image)["image_url"]["url"] for image in image_data or ()]
        body = {"token_ids": prompt_ids, "sampling_params": sampling_params | {"logprobs": 0}, "return_token_ids": True}
        reply = await self.post(body | {"content_parts": [{"type": "image_url", "url": url} for url in urls] or None})
        (choice,) = reply["choices"]
        rows = choice["routed_experts"]
        return TokenOutput(
            token_ids=choice["token_ids"],
            log_probs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            routed_experts=rows and np.load(io.BytesIO(base64.b64decode(rows))),
            stop_reason="aborted" if choice["finish_reason"] == "abort" else "completed",
            extra_fields={"global_steps": self.global_steps},
        )

    async def post(self, body):
        async with aiohttp.request("POST", f"{self.url}/inference/v1/generate", json=body) as response:
            if response.status != 200:
                raise ValueError(await response.text())
            return await response.json()


class Handle:
    """Calls an object in this process the way that Ray calls an actor: `handle.method.remote(...)`."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def call(**arguments):
            result = getattr(self._target, name)(**arguments)
            return await result if asyncio.iscoroutine(result) else result

        return SimpleNamespace(remote=lambda **arguments: asyncio.ensure_future(call(**arguments)))


def server_manager(config, server, kind=LLMServerClient):
    return kind(config, Handle(GlobalRequestLoadBalancer({"local": Handle(server)})))


class Queue:
    """Takes what the worker puts in verl's TransferQueue."""

    def __init__(self):
        self.statuses, self.rows = {}, {}

    async def async_kv_put(self, key, partition_id, tag):
        self.statuses[key] = tag["status"]

    async def async_kv_batch_put(self, keys, fields, tags, partition_id):
        for at, key in enumerate(keys):
            self.rows[key] = {name: column[at].data for name, column in fields.items()} | {"tag": tags[at]}


def make_worker(config, manager):
    with patch.object(agent_loop_tq.tq, "init"):
        return agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__(config, manager)


async def step(worker, rows, global_steps=1):
    """Hands the dataset's rows to the worker as the v1 trainer does, and waits for all their rollouts."""
    columns = collate_fn([{"index": at, **row, "uid": f"row{at}"} for at, row in enumerate(rows)])
    with patch.object(agent_loop_tq, "tq", Queue()) as queue:
        await worker.generate_sequences(get_tensordict(columns, {"global_steps": global_steps}))
        await asyncio.gather(*worker.background_tasks)
    return queue


async def main(model, engine_url):
    config = configure(model)
    worker = make_worker(config, server_manager(config, Server(engine_url)))
    prompt = [{"role": "user", "content": "I will show you pictures. Name each one's colour."}]
    queue = await step(worker, [{"raw_prompt": prompt, "extra_info": {"colours": ["red", "blue"]}}])
    for key, row in sorted(queue.rows.items()):
        print(
            f"{key}: {len(row['input_ids'])} tokens, {int(row['loss_mask'].sum())} trained,",
            f"{len(row['multi_modal_inputs']['image_grid_thw'])} images, reward {float(row['rm_scores'].sum())}",
        )
    print(queue.statuses)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
