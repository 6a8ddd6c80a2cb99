"""The verifiers plug-in, under real verifiers in an environment of its own."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.support import media
from tests.support.fake_engine import FakeEngine, Routing
from tests.support.paths import ROOT
from tests.support.real_engine import SMOLVLM
from tests.support.service import QWEN, service
from tests.trainers.scenarios import names_in, outcomes_in

SCENARIOS = Path(__file__).with_name("verifiers_scenarios.py")


@pytest.fixture(scope="module")
def run(run_in, tmp_path_factory):
    """verifiers keeps its runtimes' folders under the home folder."""
    home = tmp_path_factory.mktemp("home")
    return lambda *arguments: asyncio.to_thread(run_in, "verifiers", *arguments, env={"HOME": str(home)})


@pytest.fixture(scope="module")
def outcomes(run, vl_engine, tmp_path_factory):
    video = tmp_path_factory.mktemp("media") / "video.mp4"
    video.write_bytes(media.video())

    async def serve_and_run():
        async with (
            FakeEngine(QWEN, routing=Routing(3, 2, 512), sampling_masks=True) as fake,
            FakeEngine(SMOLVLM, routing=Routing(3, 2, 8), wrap_images=True) as wrapping,
            service(wrapping.url, tmp_path_factory.mktemp("wrapping"), SMOLVLM) as of_smolvlm,
            service(vl_engine.url, tmp_path_factory.mktemp("real")) as on_vllm,
            service(fake.url, tmp_path_factory.mktemp("fake")) as on_fake,
        ):
            return outcomes_in(await run(SCENARIOS, on_vllm.url, of_smolvlm.url, on_fake.url, fake.url, video))

    return asyncio.run(serve_and_run())


@pytest.mark.parametrize("scenario", names_in(SCENARIOS))
def test_scenario(outcomes, scenario):
    assert outcomes[scenario] == "passed", outcomes[scenario]


async def test_the_example(run, vl_engine, tmp_path):
    # The program must find the tests' taskset, as it would an installed one.
    starter = "import runpy, sys; sys.path += [sys.argv.pop(1)]; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    example, taskset = ROOT / "examples/verifiers/traces.py", "verifiers_tiles"
    async with service(vl_engine.url, tmp_path) as api:
        printed = await run("-c", starter, SCENARIOS.parent, example, api.url, taskset, taskset)
        assert (await api.call("GET", "/rollouts"))["rollouts"] == []
    pattern = r"^reward (\S+): (\d+) tokens, \d+ sampled, 14 of images, routing \(\2, 3, 2\)$"
    assert [reward for reward, _ in re.findall(pattern, printed, re.MULTILINE)] == ["0.2", "1.2"], printed
