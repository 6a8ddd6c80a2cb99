"""The contract suite's clients. Each test runs once against the fake engine, and once against the real one."""

import subprocess
from pathlib import Path

import pytest

from tests.engine.vllm_client import Vllm
from tests.support.fake_engine import fake_engine_process
from tests.support.paths import ENGINE_PYTHON
from tests.support.real_engine import ENGINES, MAX_IMAGES, MAX_MODEL_LEN


def _twins(name, *fake_flags):
    engine = ENGINES[f"{name}_engine"]
    flags = ["--max-model-len", MAX_MODEL_LEN, "--max-media", MAX_IMAGES, "--decode-media", "--token-delay", 0.005]
    flags += ["--max-stop-strings", 1024]  # as the service sets it for a child
    real = pytest.param("real", marks=pytest.mark.engine(f"{name}_engine"))

    @pytest.fixture(name=f"{name}_url", scope="module", params=["fake", real])
    def url(request):
        if request.param == "real":
            yield request.getfixturevalue(f"{name}_engine").url
        else:
            with fake_engine_process(engine.model, *flags, *fake_flags) as (fake_url, _):
                yield fake_url

    return url


vl_url = _twins("vl")
omni_url = _twins("omni", "--sampling-masks", "--api-key", ENGINES["omni_engine"].api_key)
rust_url = _twins("rust", "--shape", "rust")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The folder that make_weights.py describes."""
    folder, script = tmp_path_factory.mktemp("weights"), Path(__file__).with_name("make_weights.py")
    subprocess.run([ENGINE_PYTHON, "-P", script, ENGINES["vl_engine"].model, folder], check=True)
    return folder


@pytest.fixture
async def vl(vl_url):
    async with Vllm(vl_url) as client:
        yield client
        await client.post("/update_weight_version", {"new_version": "default"})
        await client.post("/resume")


@pytest.fixture
async def omni(omni_url):
    async with Vllm(omni_url, ENGINES["omni_engine"].api_key) as client:
        yield client


@pytest.fixture
async def rust(rust_url):
    async with Vllm(rust_url) as client:
        yield client
