"""Our reading of well-formed and damaged calls, beside that of vLLM's own parsers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.render import conformance
from tests.render.chats import TOOLS
from tests.render.damage import TEMPLATES, calls, is_reported, written
from tests.support.paths import ENGINE_PYTHON

pytestmark = pytest.mark.engine

# vLLM's tool parser and reasoning parser for each profile. Its parser for gpt-oss needs that model's real token ids.
PARSERS = {
    "hermes": ("hermes", "qwen3"),
    "qwen-xml": ("qwen3_coder", "qwen3"),
    "glm-calls": ("glm47", "glm47"),
    "gemma4": ("gemma4", "gemma4"),
    "llama3": ("llama3_json", None),
    "mistral-json": ("mistral", None),
    "mistral": ("mistral", None),
    "deepseek-v3": ("deepseek_v3", None),
    "deepseek-v3.1": ("deepseek_v31", None),
    "deepseek-v4": ("deepseek_v41", "deepseek_v41"),
    "granite": ("granite", None),
    "lfm2": ("lfm2", None),
    "inkling": ("inkling", "inkling"),
    "muse": ("muse", "muse"),
    "minicpm5": ("minicpm5", None),
    "kimi": ("kimi_k2", None),
}
ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def two_functions():
    return written("qwen-xml").text({}).replace("</tool_call>\n<tool_call>\n", "")


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@pytest.fixture(scope="module")
def vllm_calls(tmp_path_factory):
    """For each profile and text, the calls that vLLM reads. One process in the engine's environment reads them all."""
    cases = {
        profile: {
            "model": conformance.model(TEMPLATES[profile]),
            "parsers": parsers,
            "tools": TOOLS,
            "kwargs": conformance.KWARGS[2],
            "texts": [written(profile).text({}), *written(profile).single_faults()],
        }
        for profile, parsers in PARSERS.items()
    }
    cases["qwen-xml"]["texts"].append(two_functions())
    output = tmp_path_factory.mktemp("parsers") / "calls.json"
    command = [ENGINE_PYTHON, Path(__file__).with_name("run_vllm_parsers.py"), output]
    done = subprocess.run(
        command, input=json.dumps(cases), env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {
        (profile, text): [(name, decoded(arguments)) for name, arguments in found]
        for profile, results in json.loads(output.read_text()).items()
        for text, found in zip(cases[profile]["texts"], results, strict=True)
    }


@pytest.mark.parametrize("profile", PARSERS)
def test_we_differ_from_vllm_only_where_it_is_wrong_or_we_report(vllm_calls, profile):
    sample = written(profile)
    assert calls(sample.read(sample.text({}))) == vllm_calls[profile, sample.text({})] == sample.calls
    for text in sample.single_faults():
        reply = sample.read(text)
        assert calls(reply) in (vllm_calls[profile, text], sample.calls) or is_reported(reply), text


def test_two_functions_in_one_wrapper_are_read_as_vllm_reads_them(vllm_calls):
    assert calls(written("qwen-xml").read(two_functions())) == vllm_calls["qwen-xml", two_functions()]
