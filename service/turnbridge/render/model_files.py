"""A checkpoint's tokenizer, template and configuration, from the Hub or a folder. Weights are never fetched."""

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from msgspec import Struct
from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend

from turnbridge.errors import StartupError
from turnbridge.render.tiktoken import from_tiktoken

FILES = [
    *("config.json", "generation_config.json", "chat_template.*", "*processor_config.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("params.json", "tekken.json"),  # Mistral's own config and tokenizer
]
OWN_CODE_FILES = ["*.py", "tiktoken.model"]
SUB_CONFIGS = ("thinker_config", "text_config", "llm_config")

TRANSFORMERS_LAYOUT = ["--tokenizer-mode", "hf", "--config-format", "hf", "--load-format", "safetensors"]
"""Where a checkpoint has Mistral's files too, vLLM prefers those, and with them it expands no image placeholder."""


class ModelFiles(Struct, frozen=True):
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """`bos_token` and the like, which templates read as variables."""
    config: dict[str, Any]
    eos_ids: list[int]
    chat_template: str | None
    response_template: dict[str, Any] | None
    apply_template: Callable[..., Any] | None
    """The tokenizer's `apply_chat_template`, if the checkpoint's code has replaced the usual one."""
    tekken: Path | None
    """Mistral's own tokenizer file."""
    engine_flags: list[str]
    """What vLLM needs in order to read the checkpoint as the service does."""
    no_media: str | None
    """Why the checkpoint's layout rules out its media."""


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


def load_model_files(
    model: str,
    *,
    revision: str | None = None,
    tokenizer_name: str | None = None,
    tokenizer_revision: str | None = None,
    trust_remote_code: bool = False,
) -> ModelFiles:
    """As in vLLM, the template goes with the tokenizer, whose revision is by default the model's."""
    patterns = FILES + OWN_CODE_FILES * trust_remote_code
    folder = model_folder = _folder(model, revision, patterns)
    if tokenizer_name or tokenizer_revision:
        folder = _folder(tokenizer_name or model, tokenizer_revision or revision, patterns)
    config = _read_json(model_folder / "config.json") or _read_json(model_folder / "params.json")
    tekken = next(folder.glob("tekken.json"), None)
    tokenizer, backend = _load_tokenizer(tokenizer_name or model, folder, trust_remote_code)

    flags, no_media = ["--trust-remote-code"] * trust_remote_code, None
    if tekken and (model_folder / "params.json").exists():
        if any(model_folder.glob("*processor_config.json")):
            flags += TRANSFORMERS_LAYOUT
        elif config.keys() & {"vision_config", "vision_encoder", "multimodal"}:
            no_media = "Mistral's own layout is served for text only. Media needs a checkpoint in transformers' layout."

    template = tokenizer.chat_template
    if not (folder / "chat_template.jinja").exists():
        # Older multimodal checkpoints keep the template that knows about media with the processor.
        template = _read_json(folder / "chat_template.json").get("chat_template", template)
    generation = _read_json(model_folder / "generation_config.json")
    eos = [generation.get("eos_token_id", config_value(config, "eos_token_id")), tokenizer.eos_token_id]
    has_own_way = type(tokenizer).apply_chat_template is not TokenizersBackend.apply_chat_template
    return ModelFiles(
        tokenizer=backend,
        named_tokens=dict(tokenizer.special_tokens_map),
        config=config,
        eos_ids=[id for ids in eos for id in (ids if isinstance(ids, list) else [ids]) if id is not None],
        chat_template=template.get("default") if isinstance(template, dict) else template,
        response_template=_read_json(folder / "tokenizer_config.json").get("response_template"),
        apply_template=tokenizer.apply_chat_template if has_own_way else None,
        tekken=tekken,
        engine_flags=flags,
        no_media=no_media,
    )


def mistral_template(tekken: Path) -> str:
    """Mistral's own layout has no chat template. Its library, which is installed with vLLM, writes one that fits."""
    try:
        library = import_module("mistral_common.integrations.chat_templates.chat_templates")
        return str(library.convert_tokenizer_to_chat_template(tekken))
    except Exception as error:  # the library may be missing or old, and raises its own kinds for a bad file
        raise StartupError(
            f"The checkpoint has no chat template, and Mistral's library did not write one: {error}. "
            "Install mistral-common 1.13 or later, or give a template with --chat-template FILE."
        ) from error


def _load_tokenizer(model: str, folder: Path, trust_remote_code: bool) -> tuple[Any, Tokenizer]:
    """transformers' object, and the fast tokenizer that encodes as it does."""
    settings = _read_json(folder / "tokenizer_config.json")
    hint = ""
    if settings.get("auto_map") and not trust_remote_code:
        hint = " Its tokenizer is the checkpoint's own code. If you trust that, allow it with --trust-remote-code."
        if not (folder / "tokenizer.json").exists():  # transformers would guess how the ranks split text into words
            raise StartupError(f"{model} has no tokenizer.json.{hint}")
    try:
        if (folder / "tekken.json").exists():  # AutoTokenizer would give Mistral's class, which takes no template
            marks: dict[str, Any] = {} if settings else {"bos_token": "<s>", "eos_token": "</s>"}
            tokenizer: Any = TokenizersBackend.from_pretrained(folder, **marks)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if type(encoding := vars(tokenizer).get("model")).__module__ == "tiktoken.core":
            plain = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
            backend = from_tiktoken(encoding, plain)
        else:
            backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise every kind, bare Exception included
        raise StartupError(f"Cannot load a fast tokenizer (tokenizer.json) from {model}: {error}{hint}") from error
    if backend.get_vocab_size(with_added_tokens=False) < 16:
        raise StartupError(f"{model} has no tokenizer files: tokenizer.json is missing.")
    return tokenizer, backend


def _folder(model: str, revision: str | None, patterns: list[str]) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{model} is a file. Give the checkpoint's folder.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"There is no folder {model}.")
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client passes on its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        wanted = f"its revision {revision}" if revision else "a model of that name"
        raise StartupError(f"{model} is not a folder, and the Hub did not give {wanted}: {cause}") from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        # Python writes Infinity into some configs, and only its own decoder reads that.
        return msgspec.convert(json.loads(read_text(path, "file")), dict[str, Any])
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error
