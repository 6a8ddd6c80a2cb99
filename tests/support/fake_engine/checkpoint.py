"""What the fake reads from a model's files."""

import functools
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

_PADS = {"image": "<|image_pad|>", "audio": "<|audio_pad|>", "video": "<|video_pad|>"}
_WORDS = (
    "the a of to and in is it that for on with as at by from this we can then next first last open close left right "
    "red green blue small large line page table value name file list time number point step check move look find"
)


class Checkpoint:
    def __init__(self, folder):
        def read(name):
            return json.loads((folder / name).read_text()) if (folder / name).exists() else {}

        config = read("config.json")
        self.model_type = config.get("model_type", "")
        config = config.get("thinker_config", config)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.vocab_size = max(
            config.get("text_config", config).get("vocab_size", 0),
            self.tokenizer.get_vocab_size(),
        )
        self.word_ids = self.encode(_WORDS)[1:]

        eos = read("tokenizer_config.json").get("eos_token") or ""
        self.eos_id = self.tokenizer.token_to_id(eos["content"] if isinstance(eos, dict) else eos)
        stop_ids = read("generation_config.json").get("eos_token_id") or self.eos_id
        self.stop_ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]

        if self.model_type == "bagel":
            pad_ids = {"image": self.tokenizer.token_to_id(_PADS["image"])}
        elif config:
            pad_ids = {kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index")) for kind in _PADS}
        else:
            pad_ids = {kind: self.tokenizer.token_to_id(pad) for kind, pad in _PADS.items()}
        self.pad_ids = {kind: pad_id for kind, pad_id in pad_ids.items() if pad_id is not None}

    def encode(self, text, add_special_tokens=False):
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


@functools.cache
def load_checkpoint(model):
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.json")
    return Checkpoint(Path(folder))
