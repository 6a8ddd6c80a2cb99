"""python server.py MODEL ENGINE_URL: the peer, as its own rollout loop sets it up. It runs in the peer's environment.

The peer opens rollouts and reads their traces in process, so a second port lets the benchmark ask for both.
"""

import asyncio
import hashlib
import sys

import numpy as np
from aiohttp import web
from renderers.configs import Qwen3VLRendererConfig
from verifiers.v1.clients.client import ModelContext
from verifiers.v1.configs.agent import AgentConfig
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.session import RolloutSession
from verifiers.v1.task import TaskData
from verifiers.v1.trace import AgentInfo, Trace, TraceTask
from verifiers.v1.types import Sampling
from verifiers.v1.utils.memory import trim_memory


def describe(branch):
    token_ids = np.array(branch.token_ids, np.int32)
    routing = branch.routed_experts[: len(token_ids) - 1]  # the peer pads the last token's row
    return {
        "num_tokens": len(token_ids),
        "token_ids": hashlib.sha256(token_ids).hexdigest(),
        "logprobs": hashlib.sha256(np.array(branch.logprobs, np.float32)).hexdigest(),
        "routing": hashlib.sha256(np.ascontiguousarray(routing)).hexdigest(),
    }


async def main(model, engine_url):
    client = TrainClientConfig(
        base_url=f"{engine_url}/v1",
        api_key_var="BENCHMARK_ENGINE_KEY",  # the default would read the user's Prime account
        renderer=Qwen3VLRendererConfig(),
        renderer_model_name=model,
    )
    agent = AgentConfig()

    async def open_rollouts(request):
        body, keys = await request.json(), []
        context = ModelContext(model, client, Sampling(**body["sampling"]))
        for _ in range(body["count"]):
            trace = Trace(task=TraceTask(type="Task", data=TaskData(idx=0)), agent=AgentInfo(config=agent))
            keys.append(server.register(RolloutSession(context, trace))[0])
        return web.json_response({"base_url": f"{server.base_url}/v1", "keys": keys})

    async def read_rollout(request):
        trace = server.sessions[request.query["key"]].trace
        return web.json_response({"num_turns": trace.num_turns, "samples": [*map(describe, trace.branches)]})

    async def trim(request):
        trim_memory()
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/rollouts", open_rollouts), web.get("/rollout", read_rollout), web.post("/trim", trim)])
    async with InterceptionServer() as server:
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
