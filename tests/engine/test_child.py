"""`turnbridge serve` with real vLLM as its child: granite on a socket, and BAGEL on a port."""

import os
import signal
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from tests.engine.processes import children, command_line, descendants, until_gone
from tests.engine.rollouts import assert_media, play, prompt_of
from tests.engine.vllm_client import IM_END, Vllm, forcing
from tests.support import media
from tests.support.media import image_part, user
from tests.support.paths import ENGINE_COMMAND, MODELS
from tests.support.real_engine import GRANITE, START_TIMEOUT, free_port
from tests.support.served import refused
from tests.support.service import Api, routing_of, service_process

pytestmark = pytest.mark.engine


def launching(folder, model, *flags):
    return service_process(folder, model, "--engine-command", ENGINE_COMMAND, *flags, wait_for=None, process_group=0)


def vllm_of(process):
    (pid,) = (pid for pid in children(process.popen.pid) if "serve" in command_line(pid))
    return pid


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


class TestBagelOnAPort:
    """vLLM gets the template that the profile ships, so that its chat route can be compared."""

    @pytest.fixture(scope="class")
    def port(self):
        return free_port()

    @pytest.fixture(scope="class")
    def process(self, tmp_path_factory, port):
        template = files("turnbridge.render") / "profiles/bagel.jinja"
        flags = "--engine-port", port, "--engine-api-key", "key", "--", "--dtype=float32", "--chat-template", template
        with launching(tmp_path_factory.mktemp("bagel"), MODELS / "tiny-bagel", *flags) as process:
            process.wait_until(timeout=START_TIMEOUT)
            yield process

    @pytest.fixture
    async def api(self, process):
        async with Api(process.url) as api:
            yield api

    @pytest.fixture
    async def vllm(self, process, port):
        async with Vllm(f"http://127.0.0.1:{port}", "key") as client:
            yield client

    async def test_images_keep_their_order_and_equal_vllms_chat_route(self, api, vllm):
        red, blue = media.image("red"), media.image("blue", format="jpeg")
        first = user(image_part(red), "What is it?")
        second = user("This", image_part(blue, "jpeg"), "or", image_part(red), image_part(red))
        third = user(image_part(blue, "jpeg"), "Found.") | {"role": "tool", "tool_call_id": "1"}
        turns, sample = await play(api, first, second, third, sampling={"max_tokens": 4, **forcing([9707, IM_END])})

        assert_media(sample, *(("image", data) for data in (red, blue, red, red, blue)))
        assert sample["routed_experts"] is None
        assert prompt_of(turns[0]) == await vllm.chat_prompt([first])
        history = [first, turns[0]["message"], second, turns[1]["message"], third]
        assert prompt_of(sample | {"usage": turns[2]["usage"]}) == await vllm.chat_prompt(history)

    @pytest.mark.parametrize("part", [media.audio_part(media.audio()), media.video_part(media.video())])
    async def test_other_modalities_are_refused_by_name(self, api, part):
        with refused(400, "unsupported_content", "messages[0].content[1]"):
            await api.turn(await api.create(), None, [user("Here:", part)])

    async def test_the_trainer_reaches_the_weight_routes_and_generation_needs_the_key(self, api, vllm):
        async with Vllm(vllm.url) as trainer:
            assert (await trainer.generate([1])).status == 401
            assert (await trainer.post("/update_weight_version", {"new_version": "12"})).status == 200
        (turn,), _ = await play(api, user("Hi"), sampling={"max_tokens": 2})
        assert [span["version"] for span in turn["weight_versions"]] == ["12"]

    async def test_the_childs_death_ends_the_service_with_the_cause(self, process):
        """It must stay the last test of this class."""
        family = descendants(process.popen.pid)
        os.kill(vllm_of(process), signal.SIGKILL)
        assert process.popen.wait(120) == 1
        assert "vLLM was ended by signal 9" in process.log_path.read_text().splitlines()[-1]
        await until_gone(*family)
