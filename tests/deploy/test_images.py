"""The Dockerfile without Docker: its steps, then its command, in a root of their own made by bubblewrap.

The base image's part is played by this machine's system folders and a bare Python 3.14.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.deploy.commands import Stage
from tests.deploy.fleet import KEY, answers, run, running
from tests.support.media import image_part, noise_image, user
from tests.support.paths import ENGINE, ENGINE_COMMAND, ENGINE_PYTHON, ROOT, tool
from tests.support.real_engine import free_port
from tests.support.served import assert_exact
from tests.support.service import QWEN, Api, eventually

MOUNT_SOURCE = "--mount=type=bind,target=/src "
PATH = "/usr/local/bin:/usr/bin:/bin"


def copy_build_context(folder):
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    ignored = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if rule[0] != "!"))
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, folder / name)


class Image:
    def __init__(self, target, folder):
        self.stage = Stage(target)
        self.root = folder / "root"
        self._system = [tool("bwrap"), "--die-with-parent", "--bind", self.root, "/"]
        self._system += ["--dev", "/dev", "--proc", "/proc"]
        self._system += ["--perms", "1777", "--tmpfs", "/tmp"]  # first, as the cache folder may be under it
        self._python = tool("python3.14").resolve()
        python = self._python.parents[1]
        engine_python = ENGINE_PYTHON.resolve().parents[1]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys", python, engine_python, ENGINE, ENGINE.resolve()):
            if Path(path).exists():
                (self.root / Path(path).relative_to("/")).mkdir(parents=True, exist_ok=True)
                self._system += ["--dir", path, "--ro-bind", path, path]  # unlike a bind, --dir makes open parents
        (folder / "local").mkdir()
        self._system += ["--bind", folder / "local", "/usr/local"]
        self._context = folder / "context"
        copy_build_context(self._context)

    def build_step(self, command):
        env = os.environ | {"PATH": PATH, "PIP_CONSTRAINT": os.devnull}
        return run(*self._system, "--ro-bind", self._context, "/src", "--chdir", "/", "sh", "-c", command, env=env)

    def build(self):
        self.build_step(f"{shlex.quote(str(self._python))} -m venv /usr/local")
        for step in self.stage.all("RUN"):
            assert step.startswith(MOUNT_SOURCE)
            self.build_step(step.removeprefix(MOUNT_SOURCE))

    def confined(self, *command):
        """As the image's user, who can write to the volumes and /tmp alone."""
        uid, gid = self.stage.one("USER").split(":")
        volumes = [part for name in ("data", "cache") for part in ("--bind", self.root / name, f"/{name}")]
        read_only = ["--remount-ro", "/usr/local", "--remount-ro", "/", "--chdir", self.stage.one("WORKDIR")]
        if os.geteuid() == 0:
            as_user = ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups"]
        else:
            as_user = ["--uid", uid, "--gid", gid]
        shm = ["--perms", "1777", "--tmpfs", "/dev/shm"]
        return [*self._system, *volumes, *shm, *read_only, "--unshare-pid", *as_user, *command]

    @contextmanager
    def container(self, **variables):
        """The image's own command. Only the address differs, to keep it on loopback."""
        port = free_port()
        env = {"PATH": PATH} | self.stage.env | variables
        env |= {"TURNBRIDGE_HOST": "127.0.0.1", "TURNBRIDGE_PORT": str(port), "TURNBRIDGE_API_KEY": KEY}

        def is_healthy():
            return not subprocess.run(self.confined(*self.stage.health_check), env=env, capture_output=True).returncode

        assert not is_healthy()
        with running(*self.confined(*self.stage.entrypoint, *self.stage.cmd), env=env) as process:
            yield f"http://127.0.0.1:{port}", process, is_healthy


async def take_two_turns(image, **variables):
    shutil.copytree(QWEN, image.root / "cache/model", copy_function=shutil.copyfile)  # only its owner can read QWEN
    with image.container(TURNBRIDGE_MODEL="/cache/model", **variables) as (url, process, is_healthy):
        async with Api(url, KEY) as api:
            await eventually(lambda: process.poll() is not None or answers(api, "/readyz"), timeout=900)
            assert process.poll() is None and is_healthy()
            rollout = await api.create(sampling={"max_tokens": 4})
            first = await api.turn(rollout, None, [user("Look", image_part(noise_image(0)))])
            await api.turn(rollout, first, "And then?")
            (sample,) = await api.samples(rollout)
    if os.geteuid() == 0:  # otherwise the image's user is mapped to ours
        assert (image.root / "data/index.sqlite3").stat().st_uid == 2000
    return sample


async def test_the_bridge_image_serves_as_its_user_on_a_read_only_root(engine, tmp_path):
    image = Image("bridge", tmp_path)
    image.build()
    assert "Read-only" in subprocess.run(image.confined("touch", "/opt/x"), capture_output=True, text=True).stderr
    assert "torch" not in image.build_step("/opt/turnbridge/bin/pip freeze")

    sample = await take_two_turns(image, TURNBRIDGE_ENGINE_URL=engine.url)
    assert_exact(sample, engine.completed[-1], engine)


@pytest.mark.engine
async def test_the_vllm_image_has_audio_libraries_and_starts_the_engine_itself(tmp_path):
    image = Image("vllm", tmp_path)
    image.build()
    image.build_step("python3 -c 'import av, scipy, soundfile, soxr'")
    image.build_step(f"ln -s {shlex.quote(str(ENGINE_COMMAND))} /usr/local/bin/vllm")

    flags = '["--dtype=float32", "--limit-mm-per-prompt.video=0"]'
    # The real image's user has a name, which torch looks up.
    sample = await take_two_turns(image, TURNBRIDGE_ENGINE_ARGS=flags, USER="vllm")
    assert sample["routed_experts"]["shape"][0] == len(sample["token_ids"]) - 1
