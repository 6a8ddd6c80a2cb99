"""Build a tokenizer that fits Qwen3-VL and Qwen3-Omni from Alibaba's BPE ranks.

usage: make_tokenizer.py QWEN_TIKTOKEN_FILE CHAT_TEMPLATE_FILE FOLDER

The 151,643 ranks come from the qwen-agent wheel. The added tokens are reconstructed, not read from a checkpoint.
"""

import os
import sys
import tempfile
from pathlib import Path

from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# From id 151643 on, in this order.
SPECIAL_TOKENS = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
"""
PLAIN_TOKENS = """
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
    <tool_response> </tool_response> <think> </think>
"""
OMNI_TOKENS = """
    <|audio_start|> <|audio_end|> <tts_pad> <tts_text_bos> <tts_text_eod> <tts_text_bos_single> <|audio_pad|>
"""
KNOWN_IDS = {
    "<|im_start|>user\nHello world<|im_end|>": [151644, 872, 198, 9707, 1879, 151645],
    "<|image_pad|><tool_call></think><|audio_pad|>": [151655, 151657, 151668, 151675],
}


def added(names, special):
    return [AddedToken(name, special=special, normalized=False) for name in names.split()]


def main(ranks, template, folder):
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    core = TikTokenConverter(vocab_file=ranks, pattern=PATTERN, extra_special_tokens=[]).converted()
    core.normalizer = normalizers.NFC()
    core.add_special_tokens(added(SPECIAL_TOKENS, special=True))
    core.add_tokens(added(PLAIN_TOKENS, special=False))
    core.add_special_tokens(added(OMNI_TOKENS, special=True))
    with tempfile.TemporaryDirectory() as scratch:
        generic = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>")
        generic.save_pretrained(scratch)
        tokenizer = Qwen2Tokenizer.from_pretrained(scratch, unk_token=None, model_max_length=262144)
    tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)

    saved = AutoTokenizer.from_pretrained(folder)
    for text, token_ids in KNOWN_IDS.items():
        if saved.encode(text) != token_ids:
            sys.exit(f"{text!r} encodes as {saved.encode(text)}, and in Qwen's tokenizer as {token_ids}")


if __name__ == "__main__":
    main(*sys.argv[1:])
