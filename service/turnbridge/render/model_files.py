"""A checkpoint's tokenizer, template and configuration, from the Hub or a folder. Weights are never fetched."""

import json
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from msgspec import Struct
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from turnbridge.errors import StartupError

FILES = [
    "config.json",
    "generation_config.json",
    "chat_template.*",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]
SUB_CONFIGS = ("thinker_config", "text_config", "llm_config")


class ModelFiles(Struct, frozen=True):
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """`bos_token` and the like, which templates read as variables."""
    config: dict[str, Any]
    eos_ids: list[int]
    chat_template: str | None
    response_template: dict[str, Any] | None


def config_value(config: dict[str, Any], *keys: str) -> Any:
    """The first of `keys` that is set, at the top or in the language model's own section."""
    sections = [config, *(config.get(name) or {} for name in SUB_CONFIGS)]
    return next((section[key] for section in sections for key in keys if section.get(key) is not None), None)


def read_text(path: Path, what: str) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read the {what} {path}: {error}") from error


def read_template(path: Path) -> str:
    """Jinja would take a checkpoint's chat_template.json as it stands, and print the JSON around the template."""
    text = read_text(path, "chat template")
    template = _read_json(path.expanduser()).get("chat_template") if path.suffix == ".json" else text
    if not (template and isinstance(template, str)):
        raise StartupError(f"{path} holds no chat template.")
    return template


def load_model_files(model: str) -> ModelFiles:
    folder = _folder(model)
    config = _read_json(folder / "config.json")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise every kind, bare Exception included
        raise StartupError(f"Cannot load a fast tokenizer (tokenizer.json) from {model}: {error}") from error
    if backend.get_vocab_size(with_added_tokens=False) < 16:
        raise StartupError(f"{model} has no tokenizer files: tokenizer.json is missing.")

    template = tokenizer.chat_template
    if not (folder / "chat_template.jinja").exists():
        # Older multimodal checkpoints keep the template that knows about media with the processor.
        template = _read_json(folder / "chat_template.json").get("chat_template", template)
    generation = _read_json(folder / "generation_config.json")
    eos = [generation.get("eos_token_id", config_value(config, "eos_token_id")), tokenizer.eos_token_id]
    return ModelFiles(
        tokenizer=backend,
        named_tokens=dict(tokenizer.special_tokens_map),
        config=config,
        eos_ids=[id for ids in eos for id in (ids if isinstance(ids, list) else [ids]) if id is not None],
        chat_template=template.get("default") if isinstance(template, dict) else template,
        response_template=_read_json(folder / "tokenizer_config.json").get("response_template"),
    )


def _folder(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{model} is a file. Give the checkpoint's folder.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"There is no folder {model}.")
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=FILES))
    except Exception as error:  # the Hub client passes on its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder, and the Hub did not give a model of that name: {cause}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        # Python writes Infinity into some configs, and only its own decoder reads that.
        return msgspec.convert(json.loads(read_text(path, "file")), dict[str, Any])
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error
