"""The client's pixels, the audit and the examples, on real vLLM."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.client.pictures import awkward_files, saved
from tests.support import media
from tests.support.paths import ENGINE_PYTHON, ROOT
from tests.support.service import service, service_process
from turnbridge.client import AsyncClient, Client, audio_part, user, video_part

EXAMPLES = ROOT / "examples"
TOLERANCE = 1e-3  # banning placeholders moves a processed logprob by up to 2e-4


@pytest.fixture(scope="module")
def url(vl_engine, tmp_path_factory):
    with service_process(tmp_path_factory.mktemp("service"), vl_engine.model, "--engine-url", vl_engine.url) as process:
        yield process.url


@pytest.fixture
def blocking(url):
    with Client(url) as client:
        yield client


def run(*command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def two_image_turns(client):
    rollout = client.create(sampling={"max_tokens": 8, "seed": 1})
    rollout.turn(user("What is this?", media.noise_image(1)))
    rollout.turn(user(media.noise_image(2, (128, 64)), "and this?", media.noise_image(1)))
    return rollout


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", awkward_files())
def test_sample_images_are_the_pixels_that_the_engine_saw(blocking, name):
    def sample_of(file):
        rollout = blocking.create(sampling={"temperature": 0, "max_tokens": 2})
        rollout.turn(user(file))
        return rollout.samples()[0]

    def is_alike(image):
        other = sample_of(saved(Image.fromarray(np.asarray(image))))
        return np.array_equal(other.token_ids, sample.token_ids) and np.allclose(
            other.logprobs, sample.logprobs, 0, 1e-4
        )

    file = awkward_files()[name]
    sample = sample_of(file)
    assert is_alike(sample.images()[0])
    needs_no_care = name in ("broken exif", "cmyk jpeg", "16-bit png")
    assert is_alike(Image.open(io.BytesIO(file)).convert("RGB")) == needs_no_care


def test_the_audit_proves_a_rollout_with_images(blocking, url):
    rollout = two_image_turns(blocking)
    rollout.turn("Go on.", temperature=0.5)
    report = run(sys.executable, "-m", "turnbridge", "audit", rollout.id, "--json", TURNBRIDGE_URL=url)
    (found,) = json.loads(report)["samples"]
    assert (found["mismatch"], found["unscored"]) == (None, {"temperature": 8})
    assert found["logprobs"]["num_tokens"] == 16 and found["logprobs"]["max"] < TOLERANCE
    assert found["routing"]["num_rows"] == found["num_tokens"] - 1 and found["routing"]["rows"] > 0.98


async def test_the_audit_takes_audio_video_and_an_engine_with_sampling_masks(omni_engine, tmp_path):
    async with service(omni_engine.url, tmp_path, omni_engine.model, engine_api_key=omni_engine.api_key) as api:
        rollout = await AsyncClient(api.url).create(sampling={"max_tokens": 4, "top_k": 5})
        await rollout.turn(user(audio_part(media.audio()), "and", video_part(media.video())))
        (found,) = (await rollout.audit()).samples
    assert (found.mismatch, found.logprobs, found.unscored) == (None, None, {"top_k": 4})


@pytest.mark.parametrize(("script", "num_images"), [("native.py", 2), ("openai_agent.py", 0)])
def test_a_short_example_leaves_one_sample_of_two_turns(blocking, url, script, num_images):
    rollout_id = run(sys.executable, EXAMPLES / script, TURNBRIDGE_URL=url).splitlines()[-1].partition(":")[0]
    rollout = blocking.rollout(rollout_id)
    (sample,) = rollout.samples()
    assert (len(sample.turns), len(sample.images())) == (2, num_images) and sample.reward is not None
    assert rollout.audit().tokens_match


@pytest.fixture
def weights_restored(vl_engine, blocking):
    """Yields a rollout of the first weights, whose audit must agree again at the end."""
    rollout = two_image_turns(blocking)
    yield rollout
    blocking.set_policy("restored", path=vl_engine.model)
    vl_engine.reset()
    blocking.forget_policy()
    assert rollout.audit().samples[0].logprobs.max < TOLERANCE


def test_grpo_learns_and_the_trainer_agrees_with_the_sampler(vl_engine, url, weights_restored, tmp_path):
    flags = ("--url", url, "--steps", "12", "--learning-rate", "1e-3")
    output = run(ENGINE_PYTHON, EXAMPLES / "grpo/train.py", vl_engine.model, *flags, PYTHONPATH=str(ROOT / "service"))
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["versions"] for line in lines] == [[str(step)] for step in range(12)]
    assert max(line["max_gap"] for line in lines) < TOLERANCE
    assert np.mean([line["reward"] for line in lines[-3:]]) > lines[0]["reward"] + 0.2

    (found,) = weights_restored.audit().samples
    assert (found.mismatch, found.logprobs, found.engine_version) == (None, None, "12")
    assert found.stale_logprobs.mean > 10 * TOLERANCE

    (tmp_path / "lines").write_text(output)
    run(sys.executable, EXAMPLES / "grpo/plot.py", tmp_path / "lines", tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").size == (1080, 384)
