"""`turnbridge serve` with the tiny BAGEL as its child, on a port.

vLLM gets the template that the profile ships, so that its chat route can be compared.
"""

import os
import signal
from importlib.resources import files

import pytest

from tests.engine.processes import descendants, launching, until_gone, vllm_of
from tests.engine.rollouts import assert_media, play, prompt_of
from tests.engine.vllm_client import IM_END, Vllm, forcing
from tests.support import media
from tests.support.media import image_part, user
from tests.support.paths import MODELS
from tests.support.real_engine import START_TIMEOUT, free_port
from tests.support.served import refused
from tests.support.service import Api

pytestmark = [pytest.mark.engine, pytest.mark.extra]


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def process(tmp_path_factory, port):
    template = files("turnbridge.render") / "profiles/bagel.jinja"
    flags = "--engine-port", port, "--engine-api-key", "key", "--", "--dtype=float32", "--chat-template", template
    with launching(tmp_path_factory.mktemp("bagel"), MODELS / "tiny-bagel", *flags) as process:
        process.wait_until(timeout=START_TIMEOUT)
        yield process


@pytest.fixture
async def api(process):
    async with Api(process.url) as api:
        yield api


@pytest.fixture
async def vllm(process, port):
    async with Vllm(f"http://127.0.0.1:{port}", "key") as client:
        yield client


async def test_images_keep_their_order_and_equal_vllms_chat_route(api, vllm):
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
async def test_other_modalities_are_refused_by_name(api, part):
    with refused(400, "unsupported_content", "messages[0].content[1]"):
        await api.turn(await api.create(), None, [user("Here:", part)])


async def test_the_trainer_reaches_the_weight_routes_and_generation_needs_the_key(api, vllm):
    async with Vllm(vllm.url) as trainer:
        assert (await trainer.generate([1])).status == 401
        assert (await trainer.post("/update_weight_version", {"new_version": "12"})).status == 200
    (turn,), _ = await play(api, user("Hi"), sampling={"max_tokens": 2})
    assert [span["version"] for span in turn["weight_versions"]] == ["12"]


async def test_the_childs_death_ends_the_service_with_the_cause(process):
    """It must stay the last test of this module."""
    family = descendants(process.popen.pid)
    os.kill(vllm_of(process), signal.SIGKILL)
    assert process.popen.wait(120) == 1
    assert "vLLM was ended by signal 9" in process.log_path.read_text().splitlines()[-1]
    await until_gone(*family)
