"""Checkpoints to render with: the real ones at hand, and a small one made for any other template."""

import json
import re
import shutil
from functools import lru_cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests.support.paths import MODELS, TEMPLATES
from turnbridge.render import Renderer

QWEN3_VL = str(MODELS / "tiny-qwen3-vl-moe")
QWEN3_OMNI = str(MODELS / "tiny-qwen3-omni-moe")
QWEN3_TOKENIZER = str(MODELS / "qwen3-tokenizer")
BAGEL = str(MODELS / "tiny-bagel")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

SPECIAL = re.compile(
    r"<\|[\w\"]+\|>|<｜[\w▁]+｜>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<(?:start|end)_of_\w+>|<(?:sop|image|video|audio)>"
)
MARKUP = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>|｜DSML｜")
NOT_TOKENS = {"[CDATA]", "[IMPORTANT]"}

# Templates that build tokens from pieces, or whose models sample tokens that they never print.
EXTRA_TOKENS = {
    "phi4_mini": ["<|user|>", "<|system|>", "<|tool|>"],
    "gptoss": ["<|constrain|>"],
    "llama3_2": ["<|eom_id|>", "<|python_tag|>"],
    "gemma3": ["<image_soft_token>"],
}
# Families with SentencePiece vocabularies, where tokens depend on position.
METASPACE = ("mistral_7b", "mistral_v", "llava", "idefics2", "tinyllama", "phi3")
MEDIA_TOKENS = {
    "image": [
        *("<|image_pad|>", "<|image|>", "<|patch|>", "<image>", "<start_of_image>"),
        *("<|unused_200054|>", "<｜deepseek_image｜>", "[IMG]"),
    ],
    "video": ["<|video_pad|>", "<|video|>", "<video>"],
    "audio": ["<|audio_pad|>", "<|audio|>", "<audio>", "<|unused_200053|>"],
}


def template_names():
    return sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))


@lru_cache(32)  # all of them would hold 3 GB
def renderer(model):
    return Renderer.load(model)


@lru_cache(32)
def tokenizer(model):
    """transformers' own tokenizer, with the template that the renderer chose: the oracle."""
    loaded = AutoTokenizer.from_pretrained(model)
    loaded.chat_template = renderer(model).chat_template
    return loaded


def for_public_template(name: str, parent: Path) -> str:
    template = (TEMPLATES / f"{name}.jinja").read_text()
    if name != "qwen3":
        return made(parent / name, template, name)
    folder = shutil.copytree(QWEN3_TOKENIZER, parent / name)
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def made(folder: Path, template: str, name: str = "", **tokenizer_config) -> str:
    """A checkpoint without weights, whose added tokens are the markup that the template spells."""
    extra = [token for prefix, tokens in EXTRA_TOKENS.items() if name.startswith(prefix) for token in tokens]
    special = dict.fromkeys(["<s>", "</s>", *SPECIAL.findall(template), *extra])
    backend = _trained(template, metaspace=name.startswith(METASPACE) or name == "mistral")
    rstrip = name.startswith("phi3")
    backend.add_special_tokens(
        [AddedToken(token, rstrip=rstrip, normalized=False) for token in special if token not in NOT_TOKENS]
    )
    backend.add_tokens([AddedToken(token, normalized=False) for token in dict.fromkeys(MARKUP.findall(template))])

    if name == "gemma3":  # its profile names these tokens
        backend.add_tokens([AddedToken("\n" * count, normalized=False) for count in (2, 3, 4)])

    config = {"model_type": "gemma3"} if name == "gemma3" else {}
    for modality, candidates in MEDIA_TOKENS.items():
        if token := next((token for token in candidates if token in special), None):
            config[f"{modality}_token_id"] = backend.token_to_id(token)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def _trained(template, metaspace):
    """Merges come from the template's own words, so that tokens span the edge between scaffolding and content."""
    corpus = [MARKUP.sub(" ", SPECIAL.sub(" ", template)).replace("\\n", "\n")]
    if not metaspace:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            corpus, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
        )
        return backend
    pieces = ["▁", *(chr(code) for code in range(0x21, 0x7F)), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz["]
    vocab = {piece: id for id, piece in enumerate(pieces + ["".join(merge) for merge in merges])}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend
