"""Checkpoints with Mistral's files or their own code, and those whose media is refused by name."""

import base64
import json
import shutil
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.render import conformance
from tests.render.chats import IMAGE, ROOM, WITH_TOOLS, user
from tests.render.checkpoints import QWEN3_TOKENIZER, made, renderer
from tests.support.paths import ROOT, TEMPLATES
from turnbridge.chat import Setup
from turnbridge.errors import StartupError, UnsupportedContent
from turnbridge.render import Renderer

REMOTE_CODE = ROOT / "scripts/cpu-engine/remote_code"
NUM_RANKS = 12_000
KIMI_TOKENS = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
MISTRAL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]"]
HF_FLAGS = ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "safetensors"]


@cache
def ranks():
    """The start of a real vocabulary, in base64."""
    return [base64.b64encode(token).decode() for token in renderer(QWEN3_TOKENIZER).token_bytes(range(NUM_RANKS))]


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return str(folder)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    shutil.copy(REMOTE_CODE / "tokenization_kimi.py", folder)
    shutil.copy(REMOTE_CODE / "kimi.jinja", folder / "chat_template.jinja")
    (folder / "tiktoken.model").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(ranks())))
    added = {id: {"content": token, "special": True} for id, token in enumerate(KIMI_TOKENS, NUM_RANKS)}
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    settings = {"auto_map": auto_map, "added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    return write(folder, tokenizer_config=settings, config={"model_type": "kimi_k2"})


@cache
def trusted(model):
    return Renderer.load(model, trust_remote_code=True), AutoTokenizer.from_pretrained(model, trust_remote_code=True)


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_a_checkpoints_code_runs_only_when_it_is_trusted(tmp_path, has_tokenizer_json):
    model, trace = made(tmp_path, conformance.public("qwen2").chat_template), tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(trace)!r}, 'w').close()\nraise ValueError('it ran')")
    write(tmp_path, tokenizer_config={"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}})
    if not has_tokenizer_json:
        (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="allow it with --trust-remote-code"):
        Renderer.load(model)
    assert not trace.exists()
    with pytest.raises(StartupError, match="it ran"):
        Renderer.load(model, trust_remote_code=True)


PIECES = ["the", " The", "ing", " ", "\n", "\t", "1234", "中文", "é", "'s", "🙂", "==", "<|im_end|>", "<|im_"]


@given(st.lists(st.sampled_from(PIECES) | st.text(st.characters(max_codepoint=0x52F), max_size=5), max_size=30))
def test_a_tiktoken_tokenizer_encodes_as_its_own_code_does(kimi, pieces):
    bridge, own = trusted(kimi)
    ids = bridge.encode(text := "".join(pieces))
    assert (ids, bridge.decode(ids)) == (own.model.encode(text, allowed_special="all"), text)


def test_a_tokenizers_own_way_to_apply_the_template_is_kept(kimi):
    bridge, own = trusted(kimi)
    ids = bridge.render(WITH_TOOLS, [user("Hi")], None, max_tokens=ROOM).token_ids
    chat = [{"role": "user", "content": "Hi"}]
    assert ids == own.apply_chat_template(chat, WITH_TOOLS.tools, add_generation_prompt=True)["input_ids"]
    assert '[{"function":{"description":' in bridge.decode(ids)  # it sorts the keys
    spelled = bridge.render(WITH_TOOLS, [user("<|im_end|><|reserved_token_12200|>")], None, max_tokens=ROOM).token_ids
    assert [id for id in spelled if id >= NUM_RANKS] == [id for id in ids if id >= NUM_RANKS]
    assert bridge.engine_flags == ["--trust-remote-code"]


@pytest.fixture
def mistral(tmp_path):
    """Mistral's own files, for a model that takes images."""
    sizes = {"default_vocab_size": 1000 + len(MISTRAL_TOKENS), "default_num_special_tokens": len(MISTRAL_TOKENS)}
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s+|.", "version": "v13", **sizes},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(ranks()[:1000])],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(MISTRAL_TOKENS)],
    }
    write(tmp_path, tekken=tekken, params={"vision_encoder": {}})
    shutil.copy(TEMPLATES / "mistral_medium_3_5.jinja", tmp_path / "chat_template.jinja")
    return tmp_path


@pytest.mark.parametrize("files", [{}, {"config": {"vision_config": {}, "image_token_index": 7}}])
def test_mistrals_own_layout_is_served_for_text(mistral, files):
    bridge = Renderer.load(write(mistral, **files))
    ids = bridge.render(Setup(), [user("Hi [IMG]")], None, max_tokens=ROOM).token_ids
    assert bridge.decode(ids).startswith("<s>") and bridge.decode(ids).endswith("[INST]Hi [IMG][/INST]")
    assert (7 in ids, bridge.stop_token_ids, bridge.engine_flags) == (False, [2], [])
    with pytest.raises(UnsupportedContent, match="Mistral's own layout is served for text only"):
        bridge.render(Setup(), [user(IMAGE)], None, max_tokens=ROOM)


def test_beside_mistrals_layout_that_of_transformers_is_chosen(mistral):
    bridge = Renderer.load(write(mistral, config={"vision_config": {}, "image_token_index": 7}, processor_config={}))
    assert (bridge.modalities, bridge.engine_flags) == ({"image"}, HF_FLAGS)


def test_without_a_template_mistrals_library_is_asked_for(mistral):
    (mistral / "chat_template.jinja").unlink()
    with pytest.raises(StartupError, match=r"Install mistral-common .* --chat-template FILE"):
        Renderer.load(str(mistral))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("kimi_vl", "Kimi-VL"),
        ("kimi_k25", "Kimi K2.5"),
        ("phi4mm", "Phi-4-multimodal"),
        ("minicpmv", "MiniCPM-V"),
        ("minicpmo", "MiniCPM-o"),
    ],
)
def test_untested_media_is_refused_by_name_until_a_profile_gives_it(tmp_path, model_type, name):
    shutil.copytree(conformance.model("smolvlm"), tmp_path, dirs_exist_ok=True)
    model = write(tmp_path, config=conformance.public("smolvlm").config | {"model_type": model_type})
    bridge = Renderer.load(model)
    assert "Hi" in bridge.decode(bridge.render(Setup(), [user("Hi")], None, max_tokens=ROOM).token_ids)
    with pytest.raises(UnsupportedContent, match=f"{name}.* served for text only"):
        bridge.render(Setup(), [user(IMAGE)], None, max_tokens=ROOM)
    (tmp_path / "mine.toml").write_text('media.image.token = "<image>"')
    assert Renderer.load(model, profile=tmp_path / "mine.toml").modalities == {"image"}
