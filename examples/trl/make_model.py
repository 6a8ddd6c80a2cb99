"""Make a Qwen3-VL with random weights and a vocabulary of about 300 tokens, which two CPU cores can train.

usage: make_model.py FOLDER
"""

import sys
from importlib.resources import files

import torch
import transformers as tf

WORDS = ["system", "user", "assistant", "Colour", "red", "green", "blue"]  # each becomes one token
MARKS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def make_processor():
    tokenizer = tf.Qwen2Tokenizer().train_new_from_iterator([WORDS], 512, new_special_tokens=MARKS, show_progress=False)
    tokenizer.add_tokens(TAGS)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3_vl.jinja").read_text()
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    return tf.Qwen3VLProcessor(
        tf.Qwen2VLImageProcessor(**pixels), tokenizer, tf.Qwen3VLVideoProcessor(**pixels), tokenizer.chat_template
    )


def make_model(tokenizer):
    both = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    config = tf.Qwen3VLConfig(
        text_config=both | attention | {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "rope_parameters": rope},
        vision_config=both | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
        image_token_id=tokenizer.vocab["<|image_pad|>"],
        video_token_id=tokenizer.vocab["<|video_pad|>"],
        vision_start_token_id=tokenizer.vocab["<|vision_start|>"],
        vision_end_token_id=tokenizer.vocab["<|vision_end|>"],
    )
    model = tf.Qwen3VLForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    processor = make_processor()
    processor.save_pretrained(sys.argv[1])
    make_model(processor.tokenizer).save_pretrained(sys.argv[1])
