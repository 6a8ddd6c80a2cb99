import pytest
import yaml

from tests.deploy.fleet import DEPLOY, front_door, run
from tests.support.paths import tool
from tests.support.served import engine  # noqa: F401


@pytest.fixture
async def fleet(engine, tmp_path):  # noqa: F811
    """Three ready replicas, with room for more."""
    async with front_door(tmp_path) as fleet:
        for name in ("r0", "r1", "r2"):
            await fleet.start(name, engine)
        yield fleet


@pytest.fixture(scope="session")
def manifests():
    """What `kustomize build` makes, by kind and name."""
    built = yaml.safe_load_all(run(tool("kustomize"), "build", DEPLOY / "kubernetes"))
    return {(each["kind"], each["metadata"]["name"]): each for each in built}
