"""Installed outside the checkout, with no torch and no vLLM, the service runs a turn on real vLLM."""

import shutil
import subprocess
import sys

import pytest

from tests.engine.rollouts import assert_media, play
from tests.support import media
from tests.support.paths import ROOT, tool
from tests.support.service import Api, service_process


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT, check=True)


def wheel(folder):
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, less what .gitignore leaves out."""
    shutil.copytree(ROOT / "service", folder / "service")
    for path in filter(lambda path: path.is_file() and path.name != ".git", ROOT.iterdir()):
        shutil.copy(path, folder)
    git = [tool("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run(git + command, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.extra)])
async def test_an_installed_copy_serves(vl_engine, tmp_path, source):
    venv = tmp_path / "venv"
    uv("venv", "--python", sys.executable, venv)
    # uv splits the value of --constraints at spaces, so the path is relative.
    uv("pip", "install", "--python", venv, "--constraints", "scripts/pins.txt", source(tmp_path / "source"))
    installed = {path.name.partition("-")[0] for path in venv.glob("lib/*/site-packages/*.dist-info")}
    assert "turnbridge" in installed
    assert not installed & {"torch", "vllm"}

    options = {"command": [venv / "bin/turnbridge"], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    with service_process(tmp_path, vl_engine.model, "--engine-url", vl_engine.url, **options) as process:
        async with Api(process.url) as api:
            _, sample = await play(api, media.user(media.image_part(media.image())), sampling={"max_tokens": 2})
    assert_media(sample, ("image", media.image()))
