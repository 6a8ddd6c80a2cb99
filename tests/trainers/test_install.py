"""The ranges in pyproject.toml: wide enough for the trainers' own pins, and true at their lower ends."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

TEST_TOOLS = ["av", "hypothesis", "openai", "pytest", "pytest-aiohttp", "soundfile"]
# What each library touches: the template and the tokenizer, replies, the store, HTTP, images, and the commands.
CORE = [
    "tests/core",
    *(f"tests/client/test_{name}.py" for name in ("client", "episodes", "parts")),
    *(f"tests/render/test_{name}.py" for name in ("loading", "malformed_calls", "replies", "tails")),
    *(f"tests/service/test_{name}.py" for name in ("media", "process", "rollouts", "stored_formats", "turns")),
]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{done.stdout[-8000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, **options)


@pytest.mark.parametrize(
    "pins",
    [
        ["verl==0.9.1"],
        ["verl==0.9.1", "transformers==5.9.0"],  # as its vllm extra has it
        ["transformers==5.6.2"],  # prime-rl's
        ["trl==1.21.0"],
    ],
    ids=" ".join,
)
def test_it_resolves_beside_a_trainer(pins, tmp_path):
    # turnbridge asks nothing of torch, whose CUDA packages are gigabytes to fetch from an index without metadata.
    (tmp_path / "excluded.txt").write_text("torch")
    options = ["--python-version=3.12", "--no-annotate", "--excludes", tmp_path / "excluded.txt"]
    resolved = uv("pip", "compile", "pyproject.toml", "-", *options, input="\n".join(pins)).split()
    assert set(pins) <= set(resolved)


def test_the_core_passes_at_the_lowest_versions_allowed(tmp_path):
    venv = tmp_path / "venv"
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "--resolution=lowest-direct", "--requirements", "pyproject.toml")
    lowest = set(uv("pip", "freeze", "--python", venv).split())
    uv("pip", "install", "--python", venv, "--editable", ".", *TEST_TOOLS)
    assert "transformers==5.5.3" in lowest
    assert lowest <= set(uv("pip", "freeze", "--python", venv).split())

    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHON"))}
    options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    # That transformers prints a warning about Mistral for a checkpoint that does not say which version saved it.
    selection = ["-m", "not engine and not extra", "-k", "not test_imports_are_light_and_quiet", *CORE]
    assert " passed" in run(venv / "bin/python", "-m", "pytest", *options, *selection, env=env)
