"""Replicas that wait for their first weight version get it through the front door."""

from tests.deploy.fleet import KEY, front_door
from tests.support.fake_engine import FakeEngine
from tests.support.service import QWEN, service
from turnbridge.client import AsyncClient


async def test_replicas_that_were_never_ready_take_a_policy(engine, tmp_path):
    async with front_door(tmp_path) as fleet, FakeEngine(QWEN) as other:

        def replica(name, url):
            settings = {"host": fleet.host, "port": fleet.port_of(name), "replica": name, "api_key": KEY}
            return service(url, tmp_path / name, ready=False, wait_for_policy=True, **settings)

        async with replica("r0", engine.url), replica("r1", other.url):
            for name in ("r0", "r1"):
                await fleet.until(name, "not_ready")
            await AsyncClient(fleet.api.url, api_key=KEY).set_policy(7, path="/checkpoints/7")
            for name in ("r0", "r1"):
                await fleet.until(name, "ready")
            turn = await fleet.api.turn(await fleet.api.create(), None, "Hi")
            assert (engine.weights, other.weights) == ("/checkpoints/7",) * 2
    assert [span["version"] for span in turn["weight_versions"]] == ["7"]
