"""Real vLLM on the CPU, as session fixtures. Each engine starts on first use. One alone lacks the weight routes.

A start takes most of a minute. To keep an engine between runs, start it with `python -m tests.support.real_engine
vl_engine`, and set the variable that it prints.
"""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import sys
import urllib.request

import msgspec
import pytest

from tests.support.paths import ENGINE, ENGINE_COMMAND, MODELS
from turnbridge.engine import launcher
from turnbridge.settings import Settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FAMILIES = ENGINE / "families"  # made by scripts/build-engine --families
MAX_MODEL_LEN = 4096
MAX_IMAGES = 16
START_TIMEOUT = 900


class RealEngine(msgspec.Struct, frozen=True):
    model: str
    flags: tuple[str, ...]
    api_key: str | None = None
    env: dict[str, str] = {}
    """Laid over the environment that the service gives its child."""
    url: str = ""
    process_group: int | None = None

    def kill(self):
        """As when its machine is lost."""
        os.killpg(self.process_group, signal.SIGKILL)

    def post(self, path, body=None):
        """For the control routes, such as `/pause?mode=keep`."""
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body or {}).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.loads(response.read() or "null")

    def reset(self):
        """Undo what a test may have done through the control routes, short of loading weights."""
        self.post("/update_weight_version", {"new_version": "default"})
        self.post("/resume")


def _tiny_moe(**limits):
    limits = json.dumps({"image": MAX_IMAGES, "video": 4, **limits})
    return "--dtype", "float32", "--enable-return-routed-experts", "--limit-mm-per-prompt", limits


# Any image becomes at most 6 tokens, so that 88 screenshots fit the context.
_SCREENSHOTS = (*_tiny_moe(image=100, video=0), '--mm-processor-kwargs={"max_pixels":8192}')
_LORA = ("--enable-lora", "--max-lora-rank=8", "--max-loras=2", "--lora-target-modules", "qkv_proj", "o_proj")

ENGINES = {
    "vl_engine": RealEngine(str(MODELS / "tiny-qwen3-vl-moe"), _tiny_moe()),
    "rust_engine": RealEngine(
        str(MODELS / "tiny-qwen3-vl-moe"), _tiny_moe(video=0), env={"VLLM_USE_RUST_FRONTEND": "1"}
    ),
    # With sampling masks, every request needs a top_k.
    "omni_engine": RealEngine(
        str(MODELS / "tiny-qwen3-omni-moe"), (*_tiny_moe(audio=8), "--return-sampling-mask"), api_key="engine-key"
    ),
    "lora_engine": RealEngine(str(MODELS / "tiny-qwen3-vl-moe"), (*_SCREENSHOTS, *_LORA)),
    "two_server_engine": RealEngine(str(MODELS / "tiny-qwen3-vl-moe"), (*_SCREENSHOTS, "--api-server-count=2")),
    # As people start it themselves.
    "stock_engine": RealEngine(
        str(MODELS / "tiny-qwen3-vl-moe"),
        (*_SCREENSHOTS, *_LORA, "--reasoning-parser=qwen3"),
        env={"VLLM_SERVER_DEV_MODE": "0", "VLLM_MAX_STOP_STRINGS": "4"},
    ),
    "smolvlm_engine": RealEngine(
        SMOLVLM,
        (
            "--dtype=bfloat16",
            '--limit-mm-per-prompt={"image":10}',
            '--mm-processor-kwargs={"do_image_splitting":false}',
        ),
    ),
}


def _family(name, *flags, dtype="float32", **env):
    return {f"{name}_engine": RealEngine(str(FAMILIES / name), ("--dtype", dtype, *flags), env=env)}


def _float32(*towers):
    """Gemma 4's towers keep the dtype of their own config, whatever --dtype says."""
    return "--hf-overrides", json.dumps({tower: {"dtype": "float32"} for tower in towers})


_ROUTING, _OWN_CODE = "--enable-return-routed-experts", "--trust-remote-code"
ENGINES |= {
    **_family("gemma3"),
    **_family("gemma4", *_float32("vision_config", "audio_config")),
    **_family("gemma4_moe", _ROUTING, *_float32("vision_config")),
    **_family("glm4_5v", _ROUTING),
    **_family("internvl"),
    **_family("internvl_chat", _OWN_CODE),
    # On the CPU, latent attention has no prefix cache, which routing needs.
    **_family("kimi_k2", _ROUTING, _OWN_CODE, VLLM_MLA_DISABLE="1"),
    **_family("llama4", _ROUTING),
    **_family("mistral3"),
    **_family("mistral_both", "--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "safetensors"),
    **_family("mistral_only"),
    **_family("qwen2_5_vl"),
    # On the CPU, linear attention has no kernel for float32.
    **_family("qwen3_5", dtype="bfloat16"),
    **_family("qwen3_5_moe", _ROUTING, dtype="bfloat16"),
}


def free_port():
    """Below the range that Linux hands out, or another worker could be given the port before its server binds it."""
    while True:
        port = 10000 + secrets.randbelow(22000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _url_variable(name):
    return f"TEST_{name.upper()}_URL"


async def _until_healthy(child):
    exited = asyncio.create_task(child.wait())
    async with asyncio.timeout(START_TIMEOUT):
        while not exited.done():
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"{child.url}/health", timeout=10).close()
                return
            await asyncio.wait([exited], timeout=0.25)
    pytest.fail(exited.result())


@contextlib.contextmanager
def running(name):
    if url := os.environ.get(_url_variable(name)):
        yield msgspec.structs.replace(ENGINES[name], url=url)
    else:
        with started(ENGINES[name], free_port()) as engine:
            yield engine


@contextlib.contextmanager
def started(engine, port):
    """It runs an event loop, so an async test enters and leaves it in a thread."""
    assert ENGINE_COMMAND.exists(), "there is no CPU engine: run scripts/build-engine"
    settings = Settings(
        model=engine.model,
        engine_command=str(ENGINE_COMMAND),
        engine_args=[*engine.flags, "--max-model-len", str(MAX_MODEL_LEN)],
        engine_port=port,
        engine_api_key=engine.api_key,
    )
    child = launcher.ChildEngine(settings, config={})
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            with pytest.MonkeyPatch.context() as patch:
                environment = launcher._environment(settings) | engine.env
                patch.setattr(launcher, "_environment", lambda _: environment)
                runner.run(child.start())
            runner.run(_until_healthy(child))
            yield msgspec.structs.replace(engine, url=child.url, process_group=child._watchdog.pid)
        finally:
            runner.run(child.stop())


def _fixture(name, scope):
    @pytest.fixture(name=name, scope=scope)
    def fixture():
        with running(name) as engine:
            yield engine

    return fixture


vl_engine = _fixture("vl_engine", "session")
omni_engine = _fixture("omni_engine", "session")
lora_engine = _fixture("lora_engine", "session")
# One module uses each of these, and an engine holds over 2 GB.
rust_engine = _fixture("rust_engine", "module")
two_server_engine = _fixture("two_server_engine", "module")
stock_engine = _fixture("stock_engine", "module")
smolvlm_engine = _fixture("smolvlm_engine", "module")


if __name__ == "__main__":
    with running(sys.argv[1]) as kept, contextlib.suppress(KeyboardInterrupt):
        print(f"export {_url_variable(sys.argv[1])}={kept.url}", flush=True)
        signal.pause()
