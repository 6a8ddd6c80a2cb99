"""What the service assumes of vLLM's weight and LoRA routes, held against the fake engine and the real one alike."""

import json
import re
import time

import pytest

from tests.engine.vllm_client import TEXT, Vllm
from tests.support.fake_engine import FakeEngine
from tests.support.service import QWEN


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.engine("lora_engine"))])
def lora_twin(request):
    """The real engine's URL and its weights' folder, or None and a folder for the fake."""
    if request.param == "real":
        return request.getfixturevalue("lora_engine").url, request.getfixturevalue("weights")
    return None, request.getfixturevalue("tmp_path")


@pytest.fixture
async def vllm(lora_twin):
    url, folder = lora_twin
    async with FakeEngine(QWEN) as fake, Vllm(url or fake.url) as client:
        fake.failing_paths |= {str(folder / "stray-tensor"), str(folder / "absent")}
        yield client
        await client.post("/update_weight_version", {"new_version": "default"})


async def reload(vllm, path):
    return await vllm.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})


async def version(vllm):
    return json.loads(await vllm.get("/weight_info"))["weight_version"]


async def test_weight_info_has_the_version_even_in_a_pause(vl):
    assert await version(vl) == "default"
    await vl.post("/pause")
    await vl.post("/update_weight_version", {"new_version": "7"})
    assert (await version(vl), json.loads(await vl.get("/is_paused"))) == ("7", {"is_paused": True})


async def test_the_metrics_say_when_the_process_started(vl):
    (first,), (second,) = [re.findall(r"(?m)^process_start_time_seconds (\S+)", await vl.get("/metrics")) for _ in "12"]
    assert first == second
    assert 0 < float(first) < time.time()


async def test_a_reload_changes_neither_the_version_nor_the_pause_even_if_it_fails(vllm, lora_twin):
    await vllm.post("/pause")
    await vllm.post("/update_weight_version", {"new_version": "7"})
    assert (await reload(vllm, lora_twin[1] / "stray-tensor")).refused(500, "collective_rpc method failed")
    for _ in range(2):  # the second undoes what the failed load left behind
        assert (await reload(vllm, QWEN)).body == {"results": [None]}
    assert (await version(vllm), (await vllm.generate(TEXT)).status) == ("7", 503)
    await vllm.post("/resume")


async def test_a_lora_is_known_by_name_from_its_load_to_its_unload_even_in_a_pause(vllm, lora_twin):
    async def status(path, **body):
        async with vllm.session.post(path, json=body) as response:
            return response.status

    def load(folder):
        return status("/v1/load_lora_adapter", lora_name="new", lora_path=str(lora_twin[1] / folder), load_inplace=True)

    await vllm.post("/pause")
    assert (await load("absent"), await status("/tokenize", model="new", prompt="a")) == (404, 404)
    assert (await load("lora-1"), await load("lora-2")) == (200, 200)
    assert await status("/tokenize", model="new", prompt="a") == 200
    await vllm.post("/resume")
    assert {card["id"]: card["parent"] for card in json.loads(await vllm.get("/v1/models"))["data"]}["new"] == QWEN
    assert (await vllm.generate(TEXT, model="new")).status == 200
    assert [await status("/v1/unload_lora_adapter", lora_name="new") for _ in range(2)] == [200, 404]
    assert (await vllm.generate(TEXT, model="new")).refused(404, "The model `new` does not exist")
