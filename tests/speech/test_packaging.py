"""The plug-in's pins, the image and the tested engine name the same releases. Nothing here builds the image."""

import tomllib

from tests.deploy.commands import Stage, settings_of
from tests.support.paths import ROOT


def test_the_image_starts_the_plug_in_on_the_releases_that_are_tested():
    project = tomllib.loads((ROOT / "plugin/pyproject.toml").read_text())["project"]
    pins = dict(pin.split("==") for pin in project["dependencies"])
    assert pins.keys() == {"vllm", "vllm-omni"}
    assert set(project["dependencies"]) <= set((ROOT / "scripts/speech-engine/pins.txt").read_text().split())

    image = Stage("speech")
    assert image.image == f"vllm/vllm-openai:v{pins['vllm']}"
    settings = settings_of([*image.entrypoint, *image.cmd, "model"], image.env | {"TURNBRIDGE_API_KEY": "key"})
    assert settings.engine_command in project["scripts"]
    assert image.all("RUN")[0].endswith(" /src/plugin") and "!plugin" in (ROOT / ".dockerignore").read_text().split()
