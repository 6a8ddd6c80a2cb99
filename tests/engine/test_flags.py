"""vLLM's flags about the checkpoint's files reach the service too, or are refused."""

import asyncio
import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.fake_engine import FakeEngine
from tests.support.paths import ENGINE_PYTHON
from tests.support.service import QWEN, load_renderer, served_process, service_process
from turnbridge import service
from turnbridge.engine import flags
from turnbridge.errors import StartupError
from turnbridge.settings import Settings

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:"


def settings_with(*engine_args, **ours):
    return flags.with_engine_flags(Settings(**{"model": QWEN, "engine_args": list(engine_args)} | ours))


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        (["--revision", "v2"], "revision", "v2"),
        (["--revision=v1", "-tp", "2", "--revis=a=b"], "revision", "a=b"),
        (["--tokenizer-mode", "hf", "--tokenizer", "org/my_words"], "tokenizer", "org/my_words"),
        (["--tokenizer_revision", "v3"], "tokenizer_revision", "v3"),
        (["--chat-template", "t.jinja", "--chat-template-content-format", "openai"], "chat_template", Path("t.jinja")),
        (["--trust-remote-code", "--seed", "1"], "trust_remote_code", True),
        (["--tokenizer-mode", "hf", "--config-format", "hf", "--model-impl", "vllm"], "tokenizer", None),
    ],
)
def test_a_flag_becomes_the_setting(given, name, value):
    assert getattr(settings_with(*given), name) == value


def test_a_config_file_counts_and_the_command_line_wins(tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("model: other\nrevision: v1\ntokenizer: a\ntrust-remote-code: true")
    found = settings_with("--tokenizer", "b", "--config", str(config))
    assert (found.model, found.revision, found.tokenizer, found.trust_remote_code) == (QWEN, "v1", "b", True)
    config.write_text("hf-token: hf_secret: [")
    with pytest.raises(StartupError, match=r"not a YAML mapping$"):
        settings_with("--config", str(config))


@pytest.mark.parametrize(
    ("given", "ours", "cause"),
    [
        (["--revision", "v2"], {"revision": "v1"}, "--revision is given for both"),
        (["--no-trust-remote-code"], {"trust_remote_code": True}, "differ"),
        (["--trust-remote-code", "--code-revision", "v2"], {}, "--code-revision"),
        (["--chat-template", "{{ messages }}"], {}, "as a file"),
        (["--default-chat-template-kwargs", '{"enable_thinking": false}'], {}, "Set template_kwargs"),
        (["--override-generation-config.temperature=0.6"], {}, "Set sampling"),
        (["--model", "other"], {}, "MODEL"),
        (["--skip-tokenizer-init"], {}, "tokenizer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(given, ours, cause):
    with pytest.raises(StartupError, match=cause):
        settings_with(*given, **ours)


@pytest.mark.extra  # imports vLLM
def test_the_names_are_vllms_own_and_no_other_flag_is_taken_for_one():
    program = """
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
print(*make_arg_parser(FlexibleArgumentParser())._option_string_actions)
"""
    printed = subprocess.check_output([ENGINE_PYTHON, "-c", program], text=True, env={"VLLM_TARGET_DEVICE": "cpu"})
    names = set(printed.splitlines()[-1].split())
    assert names >= flags._KNOWN | set(flags._SHORT)
    assert [name for name in names - set(flags._SHORT) if flags._name(name) != name] == []


def test_the_tokenizer_and_its_template_can_come_from_another_folder(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(QWEN, name), tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    renderer = service.load_renderer(settings_with("--tokenizer", str(tmp_path)))
    assert (renderer.chat_template, renderer.config) == (TEMPLATE, load_renderer(QWEN).config)


@pytest.fixture
async def hub(tmp_path):
    """A private model with the one revision `v2`, whose template is TEMPLATE. Yields the variables that lead to it."""
    files = {name: Path(QWEN, name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    files["chat_template.jinja"], commit = TEMPLATE.encode(), "2" * 40
    etags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    async def answer(request):
        if request.headers.get("Authorization") != "Bearer hf_secret":
            return web.Response(status=401)
        if (name := request.path.rpartition("/")[2]) in files and commit in request.path:
            return web.Response(body=files[name], headers={"X-Repo-Commit": commit, "ETag": etags[name]})
        if request.path.endswith("/revision/v2"):
            return web.json_response({"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if request.path.endswith(f"/tree/{commit}"):
            return web.json_response(
                [{"type": "file", "path": n, "size": len(files[n]), "oid": etags[n]} for n in files]
            )
        return web.Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        home = tmp_path / "hub"
        yield {"HF_ENDPOINT": str(server.make_url("")), "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "cache")}


async def test_a_revision_of_a_private_model_is_the_one_that_renders(hub, tmp_path):
    async with (
        FakeEngine(QWEN) as engine,
        served_process(
            tmp_path, engine.url, "--revision", "v2", model="org/model", env=hub | {"HF_TOKEN": "hf_secret"}
        ) as (_, api),
    ):
        await api.turn(await api.create(), None, "Hi")
    assert load_renderer(QWEN).decode(engine.exchanges[0].prompt).startswith("<|im_start|>user:Hi")


@pytest.mark.parametrize(("revision", "last_line"), [("v2", "vLLM exited with status 0"), ("v3", "its revision v3")])
async def test_the_token_and_revision_after_the_dashes_fetch_the_services_files(hub, tmp_path, revision, last_line):
    given = ["--engine-command", "true", "--", "--revision", revision, "--hf-token", "hf_secret"]
    with service_process(tmp_path, "org/model", *given, wait_for=None, env=hub) as process:
        assert await asyncio.to_thread(process.popen.wait, 120) == 1
    assert last_line in process.log_path.read_text().splitlines()[-1]
    assert "hf_secret" not in process.log_path.read_text()
