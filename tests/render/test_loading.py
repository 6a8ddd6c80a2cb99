"""Checkpoints, profiles, the start-up self-check and `turnbridge check`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from typer.testing import CliRunner

from tests.render import conformance
from tests.render.chats import IMAGE, ROOM, WITH_TOOLS, parse, user
from tests.render.checkpoints import (
    BAGEL,
    GRANITE,
    QWEN3_OMNI,
    QWEN3_TOKENIZER,
    QWEN3_VL,
    SMOLVLM,
    made,
    renderer,
    tokenizer,
)
from turnbridge.chat import Setup
from turnbridge.cli import app
from turnbridge.errors import StartupError, UnsupportedContent
from turnbridge.render import Renderer

TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHAT = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT
WITH_TOOL_LIST = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHAT


def written(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("model", "stops", "media"),
    [
        (QWEN3_VL, ["<|im_end|>", "<|endoftext|>"], {"<|image_pad|>": 1, "<|video_pad|>": 2}),
        (QWEN3_OMNI, ["<|im_end|>", "<|endoftext|>"], {"<|image_pad|>": 1, "<|video_pad|>": 2, "<|audio_pad|>": 3}),
        (BAGEL, ["<|im_end|>", "<|endoftext|>"], {"<|image_pad|>": 1}),
        (QWEN3_TOKENIZER, ["<|im_end|>"], {}),
        (SMOLVLM, ["<end_of_utterance>"], {"<image>": 1}),
        (GRANITE, ["<|end_of_text|>"], {}),
    ],
)
def test_a_checkpoint_is_served_with_no_flag(model, stops, media):
    bridge, oracle = renderer(model), tokenizer(model)
    assert bridge.pieces(bridge.stop_token_ids) == stops
    assert bridge.mm_token_type_id_map == {oracle.convert_tokens_to_ids(token): kind for token, kind in media.items()}
    assert (bridge.banned_words, bridge.placeholder_ids) == (sorted(media), set(bridge.mm_token_type_id_map))
    assert len(bridge.modalities) == len(media)
    assert bridge.vocab_size == len(oracle)
    everything = [*range(1000), *range(1000, bridge.vocab_size - 200, 37), *range(bridge.vocab_size)[-200:]]
    assert bridge.decode(everything) == oracle.decode(everything, clean_up_tokenization_spaces=False)


def test_a_local_copy_has_the_fingerprint_of_the_hub_model(tmp_path):
    cached = snapshot_download(GRANITE, allow_patterns=["*.json"])
    folder = shutil.copytree(cached, tmp_path / "fine-tune", ignore=shutil.ignore_patterns("*.safetensors"))
    local = Renderer.load(str(folder))
    assert (local.fingerprint, local.profile_names) == (renderer(GRANITE).fingerprint, ("granite",))
    other = Renderer.load(str(folder), chat_template=written(tmp_path / "t.jinja", local.chat_template + "{# #}"))
    assert other.fingerprint["tokenizer"] == local.fingerprint["tokenizer"]
    assert other.fingerprint["template"] != local.fingerprint["template"]
    assert renderer(SMOLVLM).fingerprint["tokenizer"] != local.fingerprint["tokenizer"]


def test_a_missing_checkpoint_is_named(tmp_path):
    with pytest.raises(StartupError, match="no folder"):
        Renderer.load(str(tmp_path / "typo"))
    with pytest.raises(StartupError, match="is a file"):
        Renderer.load(str(written(tmp_path / "model.gguf", "")))
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Renderer.load(str(tmp_path))
    written(tmp_path / "config.json", '{"model_type": "qwen3"}')
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Renderer.load(str(tmp_path))
    written(tmp_path / "config.json", "{")
    with pytest.raises(StartupError, match=r"config\.json"):
        Renderer.load(str(tmp_path))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("", "no chat template"),
        ("{% for", "cannot render user"),
        ("<|end|>{{ messages[0].content }}", "cannot render assistant"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "nothing can end a turn"),
        (CHAT.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"), "cannot be bridged"),
    ],
)
def test_a_template_that_cannot_be_bridged_is_refused_at_start(tmp_path, template, words):
    with pytest.raises(StartupError, match=words):
        Renderer.load(made(tmp_path, template))


def test_a_role_that_fails_the_self_check_is_refused(tmp_path):
    numbered = CHAT.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'tool' }}")
    assert Renderer.load(made(tmp_path, numbered)).abilities.roles == {"system", "user", "assistant"}


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ("stop_tokens = [", "not a valid profile"),
        ("stop_token = []", "stop_token"),
        ('stop_tokens = ["<|nope|>"]', "nope"),
        ('extends = ["hermez"]', "hermes"),
        ('chat_template = "gone.jinja"', "gone.jinja"),
        ('[response_template.fields.tool_calls]\nopen_pattern = "("', "response_template"),
        ('stray_call = "("', "stray_call"),
        ('[response_template]\nfields = "x"', "profile"),
    ],
)
def test_a_bad_profile_is_refused_at_start(tmp_path, profile, words):
    with pytest.raises(StartupError, match=words):
        Renderer.load(made(tmp_path, CHAT), profile=written(tmp_path / "mine.toml", profile))


def test_the_profile_in_the_docs_adds_a_model(tmp_path):
    example = re.search(r"```toml\n(.*?)```", conformance.DOC.read_text(), re.DOTALL)[1]
    picture = "{% for p in m.content %}{{ '<|picture|>' if p.type == 'image' else p.text }}{% endfor %}"
    model = made(
        tmp_path, "{# <|call|><|end_call|><think></think> #}" + WITH_TOOL_LIST.replace("{{ m.content }}", picture)
    )
    with pytest.raises(UnsupportedContent, match="--profile"):
        Renderer.load(model).check_setup(WITH_TOOLS)

    bridge = Renderer.load(model, profile=written(tmp_path / "mine.toml", example))
    bridge.check_setup(WITH_TOOLS)
    assert len(bridge.render(Setup(), [user(IMAGE, "a")], None, max_tokens=ROOM).placeholders) == 1
    reply = parse(bridge, bridge.encode('<think>Hm.</think><|call|>lookup {"code": "a"}<|end_call|><|end|>'))
    assert (reply.reasoning, [(c.name, c.arguments) for c in reply.calls]) == ("Hm.", [("lookup", '{"code": "a"}')])
    assert "lookup " in bridge.call_grammar(WITH_TOOLS, ["lookup"], parallel=False).structural_tag


def test_a_profile_can_borrow_a_shipped_format_and_bring_a_template(tmp_path):
    model = made(tmp_path / "model", "{# <|start|><|end|><tool_call></tool_call> #}")
    written(tmp_path / "mine.jinja", WITH_TOOL_LIST)
    profile = written(tmp_path / "mine.toml", 'extends = ["hermes"]\nchat_template = "mine.jinja"')
    bridge = Renderer.load(model, profile=profile)
    assert (bridge.chat_template, bridge.profile_names) == (WITH_TOOL_LIST, ("hermes", "mine.toml"))
    assert parse(bridge, bridge.encode('<tool_call>{"name": "lookup"}</tool_call>')).calls[0].arguments == "{}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.jinja", "\ufeff" + CHAT.replace("\n", "\r\n")),
        ("chat_template.json", json.dumps({"chat_template": CHAT})),
    ],
)
def test_a_template_and_a_profile_are_read_as_people_keep_them(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = made(tmp_path / "model", "{# <|start|><|end|> #}")
    written(tmp_path / name, text)
    written(tmp_path / "mine.toml", f'\ufeffchat_template = "{name}"\r\n')
    assert Renderer.load(model, chat_template=tmp_path / name).chat_template == CHAT
    assert Renderer.load(model, profile=Path("~/mine.toml")).chat_template == CHAT


@pytest.mark.parametrize(("name", "text"), [("mine.jinja", ""), ("config.json", "{}")])
def test_a_file_that_holds_no_template_is_named(tmp_path, name, text):
    with pytest.raises(StartupError, match=f"{name} holds no chat template"):
        Renderer.load(made(tmp_path / "model", CHAT), chat_template=written(tmp_path / name, text))


def test_the_checkpoints_own_response_template_is_used(tmp_path):
    fields = {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "content": {"close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"\s*<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"value_parser": {"name": "json", "args": {"allow_non_json": True}}},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    }
    own = {"start_anchor": "<|start|>assistant\n", "fields": fields}
    bridge = Renderer.load(made(tmp_path, WITH_TOOL_LIST, response_template=own))
    ids = bridge.encode("<plan>Hm.</plan>So <run lookup>code: 7\nexact: True</run><|end|>")
    reply = parse(bridge, ids, sizes=[1] * len(ids))
    assert (reply.reasoning, reply.content) == ("Hm.", "So")
    assert json.loads(reply.calls[0].arguments) == {"code": "7", "exact": True}


def test_a_modality_needs_its_encoder(tmp_path):
    shutil.copytree(conformance.model("gemma4_v10"), tmp_path, dirs_exist_ok=True)
    written(tmp_path / "config.json", json.dumps(Renderer.load(str(tmp_path)).config | {"audio_config": None}))
    bridge = Renderer.load(str(tmp_path))
    assert bridge.modalities == {"image", "video"}
    assert "<|audio|>" in bridge.banned_words


def test_a_spelling_that_the_tokenizer_merges_into_its_token_is_refused(tmp_path):
    model = made(tmp_path, CHAT, "tinyllama")
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    spec["model"] |= {"vocab": vocab | {"<s": len(vocab)}, "merges": [["<", "s"], ["<s", ">"]]}
    written(tmp_path / "tokenizer.json", json.dumps(spec))
    with pytest.raises(UnsupportedContent, match="<s> cannot stay text"):
        Renderer.load(model).render(Setup(), [user("a <s> b")], None, max_tokens=ROOM)


def test_imports_are_light_and_quiet():
    script = """
import sys, turnbridge.render.types
assert "transformers" not in sys.modules
from turnbridge.render import Renderer
Renderer.load(sys.argv[1])
assert not {"torch", "aiohttp", "prometheus_client"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, BAGEL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def run_check(*args, **env):
    return CliRunner().invoke(app, ["check", *args], env={"COLUMNS": "200", "NO_COLOR": None, **env})


def test_check_shows_how_a_model_is_served():
    shown = run_check(QWEN3_VL).output
    for fact in ("hermes", "system, user, assistant, tool", "image (in user, tool)", "<|im_end|> (151645)"):
        assert fact in shown
    assert "A lighthouse.<|im_end|>\n<|im_start|>user\nWhere is it?" in shown
    coloured = run_check(SMOLVLM, FORCE_COLOR="1", TERM="xterm").output
    assert "\x1b[36m<|im_start|>" in coloured
    assert "\x1b[1;33m<image>" in coloured
    assert "does not print tools" in coloured


@pytest.mark.parametrize("name", ["gptoss", "mistral_nemo", "gemma", "llava_next", "glm5_3_flash", "gemma4_v10"])
def test_check_works_on_other_families(name):
    assert "Where is it?" in run_check(conformance.model(name)).output


def test_check_names_what_is_wrong(tmp_path):
    done = run_check(str(tmp_path / "typo"))
    assert (done.exit_code, done.stderr) == (1, f"turnbridge: There is no folder {tmp_path / 'typo'}.\n")
