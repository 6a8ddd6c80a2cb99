"""Real vLLM as turnbridge's child, with a chat client for each of the two servers."""

import psutil

from benchmarks import servers
from benchmarks.harnesses import Chat
from benchmarks.processes import Meter
from tests.support.paths import ENGINE_COMMAND
from tests.support.real_engine import free_port
from tests.support.service import load_renderer

SMALL_IMAGES = '--mm-processor-kwargs={"size":{"shortest_edge":4096,"longest_edge":147456}}'  # 144 tokens each
TRAINING = {"logprobs": True, "return_token_ids": True}
"""What a trainer needs of the engine's chat route, and turnbridge always keeps."""


class Vllm:
    """It listens on a port, so that its own chat route can be reached too. Every reply has `reply_tokens` tokens."""

    def __init__(self, model, reply_tokens, *flags, command=ENGINE_COMMAND):
        self.model, self.reply_tokens, port = model, reply_tokens, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.flags = ("--engine-command", command, "--engine-port", port, "--", *flags)
        self.sampling = {"temperature": 1.0, "max_tokens": reply_tokens, "ignore_eos": True}
        self.rollout_options, self.bridged_fields = {"sampling": self.sampling}, {}
        # A sampled placeholder would take the next turn's media on this route too, so it gets the same ban.
        ban = {"bad_words": list(load_renderer(model).banned_words)}
        self.direct_fields = {"model": model, **TRAINING, **self.sampling, **ban}

    async def chat(self, server, is_bridged):
        """A new rollout, through turnbridge or on the engine's own route."""
        direct = servers.Rollout("", f"{self.url}/v1", "none")
        harness = Chat(server, await server.open_one(**self.rollout_options) if is_bridged else direct, None)
        harness.options = dict(self.bridged_fields if is_bridged else self.direct_fields)
        return harness

    def check(self, reply):
        """Raises `Invalid` for a message that lacks part of what was asked for."""


def api_process(server):
    """A meter for the API process of `server`'s child. The model runs in another process."""
    (api,) = (child for child in psutil.Process(server.meter.pid).children() if "serve" in child.cmdline())
    return Meter(api.pid)
