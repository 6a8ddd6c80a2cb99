"""`turnbridge serve` with real vLLM as its child: granite on a socket. test_bagel.py has a child on a port."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.engine.processes import command_line, descendants, launching, until_gone, vllm_of
from tests.engine.rollouts import play
from tests.support.media import user
from tests.support.paths import MODELS
from tests.support.real_engine import GRANITE, START_TIMEOUT
from tests.support.service import Api, routing_of

pytestmark = pytest.mark.engine


@pytest.mark.extra  # downloads 2.7 GB of weights
async def test_granite_on_a_socket_returns_routing_and_stops_with_the_service(tmp_path):
    with launching(tmp_path, GRANITE) as process:
        process.wait_until(timeout=START_TIMEOUT)
        async with Api(process.url) as api:
            questions = user("What is the capital of France? Answer with one word."), user("And of Italy?")
            turns, sample = await play(api, *questions, sampling={"max_tokens": 12, "temperature": 0})
        assert "Paris" in turns[0]["message"]["content"]
        assert "Rome" in turns[1]["message"]["content"]
        assert (sample["renderer_token_ids"], sample["logprobs_mode"]) == (None, "processed_logprobs")
        rows = routing_of(sample)
        assert rows.shape == (len(sample["token_ids"]) - 1, 24, 8)
        assert rows.max() == 31
        assert np.diff(np.sort(rows)).all(), "a token's experts in a layer all differ"
        assert any(line["logger"] == "turnbridge.engine.child" and "Loading" in line["event"] for line in process.log)

        flags, family = command_line(vllm_of(process)), descendants(process.popen.pid)
        socket = Path(flags[flags.index("--uds") + 1])
        assert socket.is_socket()
        os.killpg(process.popen.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert process.popen.wait(120) == 0
    await until_gone(*family)
    assert not socket.parent.exists()


def test_a_child_that_cannot_start_ends_the_service_with_the_cause(tmp_path):
    with launching(tmp_path, MODELS / "tiny-bagel", "--", "--max-model-len", "9999999") as process:
        assert process.popen.wait(START_TIMEOUT) == 1
    last_line = process.log_path.read_text().splitlines()[-1]
    assert "vLLM exited with status 1" in last_line
    assert "max_model_len (9999999)" in last_line
