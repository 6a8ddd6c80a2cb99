"""The contract suite's clients. Each test runs once against the fake engine, and once against the real one."""

import pytest

from tests.engine.vllm_client import Vllm
from tests.support.fake_engine import fake_engine_process
from tests.support.real_engine import ENGINES, MAX_IMAGES, MAX_MODEL_LEN


def _twins(name, *fake_flags):
    engine = ENGINES[f"{name}_engine"]
    flags = ["--max-model-len", MAX_MODEL_LEN, "--max-media", MAX_IMAGES, "--decode-media", "--token-delay", 0.005]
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
