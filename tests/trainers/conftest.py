"""Runs programs beside a real trainer. Each trainer has an environment of its own, since their pins conflict."""

import os
import subprocess
from functools import cache

import pytest

from tests.support.paths import ROOT

NO_USAGE_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
}


@cache
def _python_of(name):
    built = subprocess.run([ROOT / "scripts/build-trainer-env", name], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return built.stdout.strip()


@pytest.fixture(scope="session")
def run_in(tmp_path_factory):
    """`run_in(NAME, *arguments)` runs the Python of `scripts/trainers/NAME.txt`, and returns what it printed.

    The environment is built on first use. The program can import this checkout's `turnbridge` and `tests`, and fails
    the test unless it exits with 0. The call blocks, so beside a service in the test's own loop use `to_thread`.
    """

    def run(name, *arguments, env=None, cwd=None, timeout=1800):
        variables = os.environ | NO_USAGE_STATISTICS | {"PYTHONPATH": f"{ROOT / 'service'}{os.pathsep}{ROOT}"}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # torch starts many times faster from bytecode
        done = subprocess.run(
            [_python_of(name), *map(str, arguments)],
            env=variables | (env or {}),
            cwd=cwd or tmp_path_factory.mktemp(name),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-8000:]}"
        return done.stdout

    return run
