"""What each part of the package may import."""

import subprocess
import sys

import pytest

IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
GLUE = {"turnbridge.api", "turnbridge.bridge", "turnbridge.store"}
IO = {"aiohttp", "prometheus_client", "turnbridge.engine"} | GLUE


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("rollout", IO | {"sqlite3"}),
        ("render", IO | {"turnbridge.rollout"}),
        ("engine", GLUE),
        ("store", {"turnbridge.api", "turnbridge.bridge", "turnbridge.engine"}),
        ("bridge", {"turnbridge.api"}),
        ("client", GLUE | {"transformers", "turnbridge.engine", "turnbridge.render"}),
    ],
)
def test_imports_go_one_way(package, forbidden):
    run = subprocess.run([sys.executable, "-c", IMPORT_ALL, f"turnbridge.{package}"], capture_output=True, check=True)
    assert not {*run.stdout.decode().split()} & (forbidden | {"torch", "vllm"})
