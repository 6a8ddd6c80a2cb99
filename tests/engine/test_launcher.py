"""The launcher, with small programs in place of vLLM. test_child.py runs it with the real one."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from tests.engine.processes import until_gone
from tests.support.paths import MODELS
from tests.support.real_engine import free_port
from turnbridge.engine import launcher
from turnbridge.engine.flags import with_engine_flags
from turnbridge.engine.launcher import ChildEngine
from turnbridge.errors import StartupError
from turnbridge.settings import Settings

ROUTING = "--enable-return-routed-experts"
MOE = {"num_experts": 8}
# Reports how it was started, starts a worker as vLLM does, and waits.
STAND_IN = """
worker = subprocess.Popen(["sleep", "600"])
report = {"flags": sys.argv[1:], "env": dict(os.environ), "pids": [os.getpid(), worker.pid], "group": os.getpgrp()}
Path(sys.argv[0] + ".part").write_text(json.dumps(report))
os.rename(sys.argv[0] + ".part", sys.argv[0] + ".json")
time.sleep(600)
"""


@pytest.fixture
def program(tmp_path):
    def write(body=STAND_IN):
        path = tmp_path / "my vllm"
        imports = "import json, os, signal, subprocess, sys, time\nfrom pathlib import Path"
        # A #! line cannot hold a path with a space, so sh starts Python, to which that line is a string.
        start = f'#!/bin/sh\n"exec" "{sys.executable}" "$0" "$@"'
        path.write_text(f"{start}\n{imports}\n{body}")
        path.chmod(0o755)
        return str(path)

    return write


async def report_of(command):
    path = Path(command + ".json")
    async with asyncio.timeout(60):
        while not path.exists():
            await asyncio.sleep(0.02)
    return json.loads(path.read_text())


@contextlib.asynccontextmanager
async def started(command, config=None, **settings):
    settings = with_engine_flags(Settings(**{"model": "org/model", "engine_command": command} | settings))
    child = ChildEngine(settings, config or {})
    await child.start()
    try:
        yield child
    finally:
        await child.stop()


async def test_by_default_the_child_is_on_a_private_socket(program, monkeypatch, tmp_path):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    monkeypatch.setenv("TURNBRIDGE_API_KEY", "the operator's")
    async with started(command := program(), engine_api_key="secret", engine_args=["--seed", "1"]) as child:
        report, path = await report_of(command), Path(child.url.removeprefix("unix:"))
        assert report["flags"] == [
            *["serve", "org/model", "--enable-scale-out", "--logprobs-mode", "processed_logprobs"],
            *["--disable-uvicorn-access-log", "--enable-prompt-tokens-details", "--max-model-len=auto"],
            *["--uds", str(path), "--seed", "1"],
        ]
        wanted = {"VLLM_API_KEY": "secret", "VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
        assert {name: report["env"][name] for name in wanted} == wanted
        assert "TURNBRIDGE_API_KEY" not in set(report["env"])
        assert len(str(path)) < 100
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert report["group"] != os.getpgrp()
    await until_gone(*report["pids"])
    assert not path.parent.exists()


async def test_a_port_brings_the_weight_routes_on_loopback(program):
    port = free_port()
    async with started(command := program(), engine_port=port, logprobs_mode="raw_logprobs") as child:
        report = await report_of(command)
    assert child.url == f"http://127.0.0.1:{port}"
    assert report["flags"][-4:] == ["--host", "127.0.0.1", "--port", str(port)]
    assert "raw_logprobs" in report["flags"]
    assert report["env"]["VLLM_SERVER_DEV_MODE"] == "1"


@pytest.mark.parametrize(
    ("config", "flags", "routed"),
    [
        ({"num_local_experts": 32}, [], True),
        ({"text_config": {"n_routed_experts": 64}}, [], True),
        ({"thinker_config": {"text_config": MOE}}, [], True),
        ({"num_local_experts": 0, "text_config": {"num_experts": None}, "llm_config": None}, [], False),
        ({"vision_config": MOE}, [], False),
        (MOE, ["-pp", "1", "-tp", "2"], True),
        (MOE, ["-pp", "2"], False),
        (MOE, ["--pipeline_parallel_size=2"], False),
        (MOE, ["--prefill-context-parallel-size", "2"], False),
        (MOE, ["--no-enable-prefix-caching"], False),
        (MOE, ["--no-enable-return-routed-experts"], False),
    ],
)
async def test_routed_experts_are_asked_for_where_vllm_can_give_them(program, config, flags, routed):
    async with started(command := program(), config, engine_args=flags):
        assert (ROUTING in (await report_of(command))["flags"]) == routed


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (
            "(EngineCore pid=7) ERROR 01-02 08:43:38 [core.py:73] torch.OutOfMemoryError: CUDA out of memory.\n"
            "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\nbye",
            ": torch.OutOfMemoryError: CUDA out of memory.",
        ),
        (
            "ImportError: harmless\n(APIServer pid=6) pydantic_core.ValidationError: 1 validation error for Config\n"
            "(APIServer pid=6)   Value error, too long",
            ": pydantic_core.ValidationError: 1 validation error for Config Value error, too long",
        ),
        ("usage: vllm\nvllm serve: error: unrecognized arguments", ": vllm serve: error: unrecognized arguments"),
        (
            "(APIServer pid=6) ZeroDivisionError: in a request\n(APIServer pid=6) EngineDeadError: See stack trace",
            ": EngineDeadError: See stack trace",
        ),
        (
            "vllm: error: unrecognized arguments: --enable-scale-out",
            ": vllm: error: unrecognized arguments: --enable-scale-out. turnbridge needs vLLM 0.30 or later.",
        ),
        ("no reason", ": no reason"),
        ("", ""),
    ],
)
async def test_an_exit_is_reported_with_its_cause(program, caplog, output, cause):
    caplog.set_level(logging.INFO, "turnbridge.engine.child")
    async with started(program(f"print({output!r}, file=sys.stderr); sys.exit(3)")) as child:
        assert await child.wait() == f"vLLM exited with status 3{cause}"
    assert caplog.messages[1:] == output.splitlines()


async def test_media_and_the_users_flags_stay_out_of_the_log(program, caplog):
    caplog.set_level(logging.INFO, "turnbridge.engine.child")
    command = program("print('ValueError: bad', bytes(range(256)) * 99, 'QUJD' * 99)")
    async with started(command, engine_args=["--hf-token", "secret"]) as child:
        assert len(await child.wait()) < 100
    assert len(caplog.messages[1]) < 100
    assert "secret" not in caplog.text


@pytest.mark.parametrize("given", [["--hf-token", "hf_secret"], ["--hf_token=hf_secret"], ["--hf-tok", "hf_secret"]])
async def test_a_hub_token_reaches_the_child_as_a_variable_and_nowhere_else(program, caplog, given):
    caplog.set_level(logging.INFO, "turnbridge.engine.child")
    command = program("print('token:', os.environ['HF_TOKEN'])" + STAND_IN)
    async with started(command, engine_args=["--seed", "-1", *given, "--enforce-eager"]):
        report = await report_of(command)
    assert (report["env"]["HF_TOKEN"], report["flags"][-3:]) == ("hf_secret", ["--seed", "-1", "--enforce-eager"])
    assert "token: ..." in caplog.messages
    assert "hf_secret" not in caplog.text + str(report["flags"])


async def test_the_child_gets_the_checkpoint_that_the_service_reads(program):
    async with started(command := program(), revision="v2", tokenizer="org/other"):
        assert {"--revision=v2", "--tokenizer=org/other"} <= set((await report_of(command))["flags"])


async def test_no_default_wins_over_a_config_file(program, tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("max_model_len: 100\nenable-prompt-tokens-details: false\npipeline-parallel-size: 2")
    async with started(command := program(), MOE, engine_args=["--config", str(config)]):
        flags = (await report_of(command))["flags"]
    assert not {"--max-model-len=auto", "--enable-prompt-tokens-details", ROUTING} & set(flags)


async def test_a_killed_child_is_noticed_while_its_worker_lives(program):
    async with started(command := program()) as child:
        pid, worker = (await report_of(command))["pids"]
        os.kill(pid, signal.SIGKILL)
        assert "signal 9" in await child.wait()
    await until_gone(worker)


async def test_a_child_that_ignores_sigterm_is_killed(program, monkeypatch):
    monkeypatch.setattr(launcher, "STOP_TIMEOUT", 0.1)
    async with started(command := program("signal.signal(signal.SIGTERM, signal.SIG_IGN)" + STAND_IN)):
        report = await report_of(command)
    await until_gone(*report["pids"])


async def test_the_child_and_its_workers_die_with_a_killed_service(program):
    service = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "turnbridge", "serve", MODELS / "tiny-qwen3-vl-moe", "--port", "0"],
        *["--engine-command", command := program(), "--data-dir", command + ".data"],
    )
    try:
        report = await report_of(command)
    finally:
        service.kill()
        await service.wait()
    await until_gone(*report["pids"], report["group"])
    assert not Path(report["flags"][-1]).parent.exists()


async def test_what_cannot_start_says_why(program, monkeypatch, tmp_path):
    async def refusal(command, **settings):
        with pytest.raises(StartupError) as caught:
            async with started(command, **settings):
                pass
        return str(caught.value)

    assert "not a program" in await refusal(str(tmp_path / "missing"))
    assert "Use --engine-port" in await refusal(program(), engine_args=["--port=8000"])
    assert "Use --engine-api-key" in await refusal(program(), engine_args=["--api_key", "secret"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in await refusal(program(), engine_port=taken.getsockname()[1])
    Path(broken := program()).write_bytes(b"\0")
    assert "cannot start" in await refusal(broken)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert "scripts/build-engine" in await refusal(None)


async def test_a_folder_under_home_reaches_the_child_spelled_out(program):
    async with started(command := program(), model="~/model"):
        assert (await report_of(command))["flags"][1] == str(Path.home() / "model")
