"""Whatever a forcing grammar allows must parse as what it was meant to force."""

import json
import subprocess
from pathlib import Path

import msgspec
import pytest

from tests.engine.vllm_client import GENERATE, Vllm
from tests.render import conformance
from tests.render.chats import ROOM, WITH_TOOLS, parse, tool, user
from tests.render.checkpoints import GRANITE, QWEN3_VL, SMOLVLM, made, renderer
from tests.render.conformance import public
from tests.support.paths import ENGINE_PYTHON, TEMPLATES
from turnbridge.chat import Setup
from turnbridge.errors import InvalidRequest
from turnbridge.render.profile import shipped_profiles

FAMILIES = [
    *("qwen2_5", "qwen3_v2", "qwen3_8", "qwen3_coder", "glm5", "gptoss", "gemma4_v10", "llama3_2", "mistral_nemo"),
    *("mistral_large_4", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "granite", *conformance.OTHERS),
]
PAINT = tool("paint", colour={"type": "string", "enum": ["red", "007"]}, wet={"type": "boolean"})
REST = {"type": "function", "function": {"name": "rest", "description": "Rests."}}
SETUP = Setup([PAINT, REST, tool("other")])
ANSWER = {"type": "object", "properties": {"done": {"type": "boolean"}}, "required": ["done"]}
MODES = ["one", "parallel", "answer"]


def grammar(bridge, tail, mode):
    if mode == "answer":
        return bridge.answer_grammar(SETUP, ANSWER, ["paint"], parallel=False, tail=tail)
    return bridge.call_grammar(SETUP, ["paint", "rest"], parallel=mode == "parallel", tail=tail)


def assert_obeys(reply, mode):
    assert reply.call_errors == ()
    if mode == "answer" and not reply.calls:
        assert json.loads(reply.content)["done"] in (True, False)
        return
    assert reply.content == ""
    assert len(reply.calls) == 1 or (mode == "parallel" and reply.calls)
    for each in reply.calls:
        arguments = json.loads(each.arguments)
        if each.name == "rest":
            assert arguments == {}
        else:
            assert (each.name, arguments["colour"]) in (("paint", "red"), ("paint", "007"))
            assert arguments.get("wet", True) in (True, False)


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    """xgrammar is in the engine's environment only, so one process there walks every grammar."""
    models = {name: conformance.model(name) for name in FAMILIES if name != "granite"}
    models["granite"] = made(tmp_path_factory.mktemp("granite"), renderer(GRANITE).chat_template)
    cases, tails = {}, {}
    for name, model in models.items():
        bridge = renderer(model)
        tails[name] = bridge.render(Setup(), [user("Go")], None, max_tokens=ROOM)
        closers = [bridge.encode(each) for each in ("</think>", "[/THINK]", "<channel|>", "<|end|>")]
        for mode in MODES:
            cases[name, mode] = {
                "model": model,
                "tag": grammar(bridge, tails[name], mode).structural_tag,
                "stop_ids": bridge.stop_token_ids,
                "closers": [ids for ids in closers if len(ids) == 1],
                "count": 12,
            }
    command = [ENGINE_PYTHON, Path(__file__).with_name("walk_grammars.py")]
    done = subprocess.run(command, input=json.dumps(list(cases.values())), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {
        (name, mode): [parse(renderer(models[name]), ids, SETUP, tails[name]) for ids in found if ids]
        for (name, mode), found in zip(cases, json.loads(done.stdout), strict=True)
    }


@pytest.mark.engine
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FAMILIES)
def test_what_xgrammar_allows_parses_as_forced(walks, name, mode):
    replies = walks[name, mode]
    assert len(replies) >= 6
    for reply in replies:
        assert_obeys(reply, mode)


def test_every_call_syntax_is_walked():
    walked = {"granite"} | {each for name in FAMILIES if name != "granite" for each in public(name).profile_names}
    assert {name for name, profile in shipped_profiles().items() if profile.call_syntax} <= walked


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_coder"])
async def test_a_random_model_on_vllm_obeys(vl_engine, template, mode):
    bridge = type(renderer(QWEN3_VL)).load(QWEN3_VL, chat_template=TEMPLATES / f"{template}.jinja")
    tail = bridge.render(SETUP, [user("Go")], None, max_tokens=ROOM)
    sampling = {"max_tokens": 600, "seed": 1, "structured_outputs": msgspec.to_builtins(grammar(bridge, tail, mode))}
    async with Vllm(vl_engine.url) as vllm:
        answer = await vllm.post(GENERATE, {"token_ids": tail.token_ids, "sampling_params": sampling})
    assert answer.ending[0] == "stop"
    assert_obeys(parse(bridge, answer.token_ids, SETUP, tail), mode)


def test_a_plain_schema_is_enough_without_calls_or_reasoning():
    assert renderer(SMOLVLM).answer_grammar(Setup(), ANSWER, [], parallel=False).json == ANSWER
    assert public("qwen3_8").answer_grammar(Setup(), ANSWER, [], parallel=False).structural_tag


def test_a_call_that_cannot_be_forced_is_refused():
    for bridge, names in ((public("lfm2_2_5"), ["lookup"]), (renderer(QWEN3_VL), ["launch"]), (renderer(QWEN3_VL), [])):
        with pytest.raises(InvalidRequest) as raised:
            bridge.call_grammar(WITH_TOOLS, names, parallel=True)
        assert raised.value.param == "tool_choice"


@pytest.mark.parametrize(
    ("name", "closer"),
    [
        *((name, "</tool_call>") for name in ("qwen3", "qwen3_8", "glm5")),
        ("gemma4_v10", "<tool_call|>"),
        *((name, None) for name in ("llama3_2", "granite 3.1", "deepseekv3", "mistral_large_4", "phi4")),
    ],
)
def test_the_token_that_ends_one_call(name, closer):
    assert public(name).call_closer == closer
