"""python server.py MODEL ENGINE_URL: agentcore-rl-toolkit's `RolloutGateway`. It runs in that peer's environment.

A trainer opens the gateway's sessions and reads them in process, so two more routes let the benchmark ask for both.
"""

import asyncio
import hashlib
import json
import re
import sys
import uuid

import numpy as np
from agentcore_rl_toolkit.rollout_gateway import HfTemplateRenderer, RolloutGateway
from agentcore_rl_toolkit.rollout_gateway.sampling_backends.vllm_http import VllmHttpBackend
from aiohttp import web
from transformers import AutoTokenizer

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def parse_tool_calls(text, tools):
    """Qwen's format. The gateway's own parser for it needs an older transformers."""
    calls = [json.loads(call) for call in _CALL.findall(text)]
    uses = [{"name": call["name"], "input": call["arguments"]} for call in calls]
    return _CALL.sub("", text).removesuffix("<|im_end|>"), uses, False


def describe(record):
    logprobs = np.zeros(len(record.token_ids), np.float32)
    logprobs[-len(record.logprobs) :] = record.logprobs  # the gateway leaves out the first prompt
    return {
        "num_tokens": len(record.token_ids),
        "token_ids": hashlib.sha256(np.array(record.token_ids, np.int32)).hexdigest(),
        "logprobs": hashlib.sha256(logprobs).hexdigest(),
        "routing": None,
    }


async def main(model, engine_url):
    renderer = HfTemplateRenderer(AutoTokenizer.from_pretrained(model), tool_parser=parse_tool_calls)
    gateway = RolloutGateway(
        backend=VllmHttpBackend(engine_url), renderer=renderer, history_mode="linear", linear_on_nonlinear="error"
    )

    async def open_rollouts(request):
        body = await request.json()
        sampling = {"temperature": body["sampling"]["temperature"], "max_new_tokens": body["sampling"]["max_tokens"]}
        keys = [uuid.uuid4().hex for _ in range(body["count"])]
        for key in keys:
            gateway.create_session(key, sampling_defaults=sampling)
        return web.json_response({"base_url": f"{request.url.origin()}/v1", "keys": keys})

    async def read_rollout(request):
        records = await gateway.finish_session(request.query["key"])
        num_turns = sum(int((np.diff([0, *record.loss_mask]) == 1).sum()) for record in records)
        return web.json_response({"num_turns": num_turns, "samples": [*map(describe, records)]})

    gateway.app.add_routes([web.post("/rollouts", open_rollouts), web.get("/rollout", read_rollout)])
    runner = web.AppRunner(gateway.app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
