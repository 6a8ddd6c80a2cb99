"""What each part of the package may import."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import turnbridge

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
ABOVE_THE_STORE = {"turnbridge.api", "turnbridge.service", "turnbridge.turn"}
IO = ABOVE_THE_STORE | {"aiohttp", "prometheus_client", "turnbridge.engine", "turnbridge.store"}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("rollout", IO | {"sqlite3"}),
        ("render", IO | {"turnbridge.rollout"}),
        ("engine", ABOVE_THE_STORE | {"turnbridge.store"}),
        ("store", ABOVE_THE_STORE | {"turnbridge.engine"}),
        ("turn", {"turnbridge.api", "turnbridge.service"}),
        ("history", {"turnbridge.api", "turnbridge.service"}),
        ("client", IO - {"aiohttp"} | {"transformers", "turnbridge.render"}),
    ],
)
def test_imports_go_one_way(package, forbidden):
    run = subprocess.run([sys.executable, "-c", IMPORT_ALL, f"turnbridge.{package}"], capture_output=True, check=True)
    assert not {*run.stdout.decode().split()} & (forbidden | {"torch", "vllm"})


def test_only_the_store_knows_its_tables_and_files():
    package = Path(turnbridge.__file__).parent
    outside = [path for path in package.rglob("*.py") if path.parent != package / "store"]
    assert len(outside) > 50
    assert [path.name for path in outside if re.search(r"turnbridge\.store\.|sqlite3", path.read_text())] == []
