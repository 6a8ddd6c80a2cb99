"""What a container runs: the Dockerfile's stages, and the settings that a command and its variables come to."""

import json
import os
import shlex
from unittest.mock import patch

import typer

from tests.support.paths import ROOT
from turnbridge.cli import app
from turnbridge.cli.serve import settings_from
from turnbridge.settings import Settings


class Stage:
    """One target of the Dockerfile."""

    def __init__(self, target):
        lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
        self._steps = []
        for keyword, _, rest in (line.partition(" ") for line in lines if line[:1].isalpha()):
            if keyword == "FROM":
                is_ours = rest.endswith(f" AS {target}")
            if is_ours:
                self._steps.append((keyword, rest))
        self.image = self.one("FROM").split()[0]
        self.env = dict(pair.split("=", 1) for pairs in self.all("ENV") for pair in shlex.split(pairs))
        self.entrypoint, self.cmd = json.loads(self.one("ENTRYPOINT")), json.loads(self.one("CMD"))
        self.health_check = json.loads(self.one("HEALTHCHECK").partition(" CMD ")[2])

    def all(self, keyword):
        return [rest for each, rest in self._steps if each == keyword]

    def one(self, keyword):
        (rest,) = self.all(keyword)
        return rest


def pod_of(manifests, kind="StatefulSet", name="turnbridge"):
    return manifests[kind, name]["spec"]["template"]


def settings_of(command, env):
    program, subcommand, *arguments = command
    assert (program, subcommand) == ("turnbridge", "serve")
    # A misspelled variable would only be ignored.
    assert {name.removeprefix("TURNBRIDGE_").lower() for name in env if name.startswith("TURNBRIDGE_")} <= set(
        Settings.model_fields
    )
    with patch.dict(os.environ, env, clear=True):
        return settings_from(typer.main.get_command(app).commands["serve"].make_context("serve", arguments))
