"""The verl plug-in: under verl's real workers in an environment of its own, and its engine adapter alone."""

import asyncio
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest

from tests.support import media
from tests.support.paths import ENGINE_PYTHON, ROOT
from tests.support.service import QWEN, load_renderer
from tests.trainers.scenarios import names_in, outcomes_in
from turnbridge.client import user, video_part
from turnbridge.errors import BridgeError, EngineError, InvalidRequest, StartupError
from turnbridge.trainers import verl_engine
from turnbridge.trainers.verl_engine import Backend, EmbeddedService, Playing

SCENARIOS = Path(__file__).with_name("verl_scenarios.py")


@pytest.fixture(scope="module")
def outcomes(run_in, vl_engine, tmp_path_factory):
    home = {"HOME": str(tmp_path_factory.mktemp("home"))}  # verifiers keeps its runtimes' folders there
    return outcomes_in(run_in("verl", SCENARIOS, vl_engine.model, vl_engine.url, env=home))


@pytest.mark.parametrize("scenario", names_in(SCENARIOS))
def test_scenario(outcomes, scenario):
    assert outcomes[scenario] == "passed", outcomes[scenario]


class Scripted:
    """verl's `generate`, with replies that a model with random weights would never give."""

    def __init__(self):
        self.replies, self.calls, self.num_expanded = [], [], 0
        self.encode = load_renderer(QWEN).encode

    def expand(self, placeholder, image):
        self.num_expanded += 1
        return self.encode(placeholder) * (image.width // 16)

    async def generate(self, request_id, **arguments):
        self.calls.append(arguments | {"request_id": request_id})
        reply = self.replies.pop(0) if request_id == "sticky" else "probe"
        if isinstance(reply, Exception):
            raise reply
        text, changes = (reply, {}) if isinstance(reply, str) else reply
        ids = self.encode(text)[: arguments["sampling_params"]["max_tokens"]]
        num_prompt = len(arguments["prompt_ids"]) + sum(
            image.width // 16 - 1 for image in arguments["image_data"] or ()
        )
        output = {
            "token_ids": ids,
            "log_probs": [0.0] * len(ids),
            "routed_experts": np.ones((num_prompt + len(ids) - 1, 3, 2), np.int32),
            "stop_reason": "completed",
            "extra_fields": {"global_steps": 3},
        }
        return SimpleNamespace(**output | changes)

    def backend(self):
        lengths = {"prompt_length": 500, "response_length": 500, "context_length": 1000}
        (eos,) = self.encode("<|im_end|>")
        return Backend(model="policy", generate=self.generate, expand=self.expand, eos_token_id=eos, **lengths)


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    verl = Scripted()
    service = EmbeddedService(verl.backend(), {"model": QWEN, "data_dir": tmp_path_factory.mktemp("data")})
    yield verl, service
    service.close()


@pytest.fixture
def verl(embedded):
    embedded[0].replies.clear()
    return embedded[0]


@pytest.fixture
async def rollout(embedded):
    _, service = embedded
    async with service.client as client:
        rollout = await client.create()
        with service.playing(rollout.id, Playing("sticky", priority=5)):
            yield rollout


async def test_verl_is_not_called_outside_an_episode(tmp_path):
    verl = Scripted()
    service = await asyncio.to_thread(EmbeddedService, verl.backend(), {"model": QWEN, "data_dir": tmp_path})
    try:
        with pytest.raises(BridgeError):
            await service.client.wait_until_ready(timeout=2)
        assert verl.calls == []
        with service.playing("any", Playing("sticky")):
            await service.client.wait_until_ready()
        assert verl.calls
    finally:
        await service.client.close()
        service.close()


def test_a_service_that_cannot_start_says_why(tmp_path):
    with pytest.raises(StartupError, match="chat template"):
        EmbeddedService(Scripted().backend(), {"model": QWEN, "chat_template": tmp_path / "missing"})


async def test_the_adapter_and_the_service_need_their_keys(embedded, rollout):
    adapter = verl_engine.VerlEngine(embedded[0].backend(), load_renderer(QWEN))
    async with adapter.listening() as url:
        for each in (f"{url}/v1/models", f"{rollout.base_url}/models"):
            async with aiohttp.request("GET", each) as response:
                assert response.status == 401


@pytest.mark.parametrize(
    ("reply", "sampling", "ending"),
    [
        ("Yes.<|im_end|>", {"max_tokens": 3}, ("Yes.", "stop", None)),
        ("Yes.<|im_end|>", {"max_tokens": 2}, ("Yes.", "length", None)),
        ("Yes.", {"max_tokens": 2, "stop_token_ids": [13]}, ("Yes", "stop", 13)),
        ("One two three", {"stop": "o th"}, ("One tw", "stop", "o th")),
        (("No no no", {"stop_reason": "repetition"}), {}, ("No no no", "length", None)),
    ],
)
async def test_how_a_reply_ended_is_read_from_its_tokens(verl, rollout, reply, sampling, ending):
    verl.replies.append(reply)
    turn = await rollout.turn("Hello", **sampling)
    assert (turn.message.content, turn.finish_reason, turn.stop_reason) == ending
    assert (verl.calls[-1]["request_id"], verl.calls[-1]["priority"]) == ("sticky", 5)


async def test_aborts_without_tokens_or_routing_are_sampled_again(verl, rollout):
    aborted = {"stop_reason": "aborted", "routed_experts": None}
    verl.replies += [("", aborted | {"log_probs": None}), ("Lost", aborted), "Kept<|im_end|>"]
    assert (await rollout.turn("Hello")).message.content == "Kept"


async def test_an_image_is_measured_once_and_sent_again_after_it_left_the_cache(verl, rollout, monkeypatch):
    verl.replies += ["Seen<|im_end|>"] * 4
    before = verl.num_expanded
    await rollout.turn(user(media.noise_image(1)))
    await rollout.turn("Again")
    assert verl.num_expanded == before + 1
    monkeypatch.setattr(verl_engine, "_CACHED_PIXELS", 1)
    await rollout.turn(user(media.noise_image(2, (32, 32))))
    await rollout.turn("Again")
    assert verl.num_expanded > before + 2
    assert [image.size for image in verl.calls[-1]["image_data"]] == [(64, 64), (32, 32)]
    assert [item.length for item in (await rollout.samples())[0].media] == [4, 2]


async def test_what_verl_cannot_serve_is_refused(embedded, verl, rollout):
    with pytest.raises(BridgeError, match="text and images only"):
        await rollout.turn(user(video_part(media.video())))
    for options, complaint in (({"adapter": "mine"}, "no adapter"), ({"top_logprobs": 2}, "no other")):
        with pytest.raises(InvalidRequest, match=complaint):
            await (await embedded[1].client.create(**options)).turn("Hello")
    verl.replies.append(ValueError("Traceback\nbad_words is too long"))
    with pytest.raises(InvalidRequest, match=r"request: bad_words is too long$"):
        await rollout.turn("Hello")
    verl.replies.append(("Yes<|im_end|>", {"log_probs": None}))
    with pytest.raises(EngineError, match="0 logprobs for 2 tokens"):
        await rollout.turn("Hello")


def test_vllm_takes_the_sampling_parameters():
    program = """
import json, sys, msgspec
from vllm import SamplingParams
from turnbridge.trainers.verl_engine import Sampling, vllm_params
made = SamplingParams(**vllm_params(msgspec.json.decode(sys.argv[1], type=Sampling), 4) | {"logprobs": 0})
nested = [made.structured_outputs.choice, made.repetition_detection.min_count]
print(json.dumps([*nested, [*made.logit_bias], made.min_tokens]))
"""
    sampling = {
        "structured_outputs": {"choice": ["a"]},
        "repetition_detection": {"max_pattern_size": 2, "min_count": 3},
        "logit_bias": {"7": 1.0},
        "min_tokens": 9,
        "stop": "x",
    }
    env = os.environ | {"PYTHONPATH": str(ROOT / "service")}
    printed = subprocess.check_output([ENGINE_PYTHON, "-c", program, json.dumps(sampling)], env=env, text=True)
    assert json.loads(printed.splitlines()[-1]) == [["a"], 3, [7], 4]
