"""Make tiny checkpoints of popular families: the real architecture and processor, random weights, a made tokenizer.

usage: make_families.py TEMPLATES FOLDER [NAME...]

TEMPLATES holds the public chat templates that TRL collects. It has none for three of these, so GLM-4.5V and
Mistral Small 3 take a later model's of the same family, and InternVL takes a stand-in.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.models.llama4.processing_llama4 import chat_template as LLAMA4_TEMPLATE

VOCAB = 512
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEXT = dict(SMALL, vocab_size=VOCAB, num_key_value_heads=1, head_dim=32, max_position_embeddings=32768)
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 64,
    "initializer_range": 0.2,
}
SIZE = {"shortest_edge": 56 * 56, "longest_edge": 512 * 512}
WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
CHATML = (
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"
)
CALLS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
MISTRAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]
    [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
    [ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]
"""
INTERNVL_MARKS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
INTERNVL_TEMPLATE = (
    "{%- set marks = {'image': '<IMG_CONTEXT>\\n', 'video': '<video>\\n'} %}"
    "{%- for message in messages %}{{- '<|im_start|>' + message.role + '\\n' }}"
    "{%- if message.content is string %}{{- message.content }}{%- else %}"
    "{%- for part in message.content %}{{- marks.get(part.type) or part.text }}{%- endfor %}{%- endif %}"
    "{{- '<|im_end|>\\n' }}{%- endfor %}{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
)


def tokenizer(special, markup="", *, sentencepiece=False, bos=None, eos, pad, **named):
    """One token for each byte, runs of up to four newlines, then the family's own tokens. Encoding adds `bos`."""
    n = "\n" if sentencepiece else "Ċ"
    merges = [(n, n), (n * 2, n * 2), (n * 2, n)]
    if sentencepiece:
        alphabet = ["▁", n, *map(chr, range(0x21, 0x7F)), *(f"<0x{byte:02X}>" for byte in range(256))]
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=sentencepiece))
    if sentencepiece:
        core.normalizer = normalizers.Replace(" ", "▁")
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), to_bytes])
        core.decoder = decoders.ByteLevel()
    core.add_special_tokens([AddedToken(token, normalized=False) for token in special.split()])
    core.add_tokens([AddedToken(token, normalized=False) for token in markup.split()])
    core.add_tokens([f"<unused{i}>" for i in range(VOCAB - core.get_vocab_size())])
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return tf.TokenizersBackend(
        tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=pad, extra_special_tokens=named
    )


def ids(tok, **tokens):
    return {key: tok.vocab[token] for key, token in tokens.items()}


def text(tok, **changes):
    return (
        TEXT
        | {"bos_token_id": tok.bos_token_id, "eos_token_id": tok.eos_token_id, "pad_token_id": tok.pad_token_id}
        | changes
    )


def qwen_ids(tok):
    return ids(
        tok,
        image_token_id="<|image_pad|>",
        video_token_id="<|video_pad|>",
        vision_start_token_id="<|vision_start|>",
        vision_end_token_id="<|vision_end|>",
    )


# Each family gives its config, its processor and its stop tokens. `template` reads a public template by its name.


def gemma3(template):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tok = tokenizer(
        "<pad> <eos> <bos> <unk> <start_of_turn> <end_of_turn> " + " ".join(marks.values()),
        sentencepiece=True,
        bos="<bos>",
        eos="<eos>",
        pad="<pad>",
        **marks,
    )
    config = tf.Gemma3Config(
        text_config=text(
            tok, query_pre_attn_scalar=32, sliding_window=1024, layer_types=["sliding_attention", "full_attention"]
        ),
        vision_config=dict(SMALL, image_size=112, patch_size=14, vision_use_head=False),
        mm_tokens_per_image=16,
        **ids(tok, **{f"{key}_index": token for key, token in marks.items()}),
    )
    images = tf.Gemma3ImageProcessor(size={"height": 112, "width": 112})
    return config, tf.Gemma3Processor(images, tok, template("gemma3"), image_seq_length=16), "<eos> <end_of_turn>"


def llama4(template):
    tok = tokenizer(
        "<|begin_of_text|> <|end_of_text|> <|header_start|> <|header_end|> <|eom|> <|eot|> <|python_start|> "
        "<|python_end|> <|finetune_right_pad|> <|image_start|> <|image_end|> <|tile_x_separator|> "
        "<|tile_y_separator|> <|image|> <|patch|>",
        bos="<|begin_of_text|>",
        eos="<|eot|>",
        pad="<|finetune_right_pad|>",
    )
    config = tf.Llama4Config(
        text_config=text(tok, num_hidden_layers=4, intermediate_size_mlp=128, num_local_experts=4),
        vision_config=dict(
            SMALL,
            image_size=56,
            intermediate_size=256,
            projector_input_dim=64,
            projector_output_dim=64,
            vision_output_dim=64,
        ),
        **ids(tok, boi_token_index="<|image_start|>", eoi_token_index="<|image_end|>", image_token_index="<|patch|>"),
    )
    images = tf.Llama4ImageProcessor(size={"height": 56, "width": 56})
    return config, tf.Llama4Processor(images, tok, chat_template=LLAMA4_TEMPLATE), "<|end_of_text|> <|eom|> <|eot|>"


def glm4_5v(template):
    marks = {
        "image_start_token_id": "<|begin_of_image|>",
        "image_end_token_id": "<|end_of_image|>",
        "image_token_id": "<|image|>",
        "video_start_token_id": "<|begin_of_video|>",
        "video_end_token_id": "<|end_of_video|>",
        "video_token_id": "<|video|>",
    }
    tok = tokenizer(
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> " + " ".join(marks.values()),
        f"{CALLS} <arg_key> </arg_key> <arg_value> </arg_value>",
        eos="<|endoftext|>",
        pad="<|endoftext|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    config = tf.Glm4vMoeConfig(
        text_config=text(
            tok,
            num_hidden_layers=3,
            moe_intermediate_size=96,
            n_routed_experts=8,
            num_experts_per_tok=2,
            use_qk_norm=False,
            rope_parameters=rope,
        ),
        vision_config=QWEN_VISION,
        **ids(tok, **marks),
    )
    processor = tf.Glm4vProcessor(
        tf.Glm4vImageProcessor(size=SIZE), tok, tf.Glm4vVideoProcessor(size=SIZE), template("glm5_3_flash")
    )
    return config, processor, "<|endoftext|> <|user|> <|observation|>"


def mistral3_with(tok, template, **sizes):
    config = tf.Mistral3Config(
        text_config=text(tok, model_type="mistral", sliding_window=None, **sizes),
        tie_word_embeddings=False,
        vision_config=dict(SMALL, model_type="pixtral", image_size=280, patch_size=14, hidden_act="silu"),
        **ids(tok, image_token_index="[IMG]"),
    )
    images = tf.PixtralImageProcessor(size={"longest_edge": 280}, patch_size=14)
    return config, tf.PixtralProcessor(images, tok, 14, spatial_merge_size=2, chat_template=template), "</s>"


def mistral3(template):
    return mistral3_with(tokenizer(MISTRAL_TOKENS, bos="<s>", eos="</s>", pad="<pad>"), template("mistral_medium_3_5"))


def qwen3_5(template, config_class=tf.Qwen3_5Config, **sizes):
    tok = tokenizer(CHATML, CALLS, eos="<|im_end|>", pad="<|endoftext|>")
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    }
    linear = {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    config = config_class(
        text_config=text(tok, num_hidden_layers=4, head_dim=64, rope_parameters=rope, **linear, **sizes),
        vision_config=dict(QWEN_VISION, deepstack_visual_indexes=[]),
        **qwen_ids(tok),
    )
    pixels = {"size": SIZE, "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = tf.Qwen3VLProcessor(
        tf.Qwen2VLImageProcessor(**pixels), tok, tf.Qwen3VLVideoProcessor(**pixels), template("qwen3_5_think")
    )
    return config, processor, "<|im_end|> <|endoftext|>"


def qwen3_5_moe(template):
    experts = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "shared_expert_intermediate_size": 96,
    }
    return qwen3_5(template, tf.Qwen3_5MoeConfig, **experts)


def qwen2_5_vl(template):
    tok = tokenizer(CHATML, "<tool_call> </tool_call>", eos="<|im_end|>", pad="<|endoftext|>")
    config = tf.Qwen2_5_VLConfig(
        text_config=text(tok, rope_parameters={"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}),
        vision_config=dict(QWEN_VISION, fullatt_block_indexes=[1], tokens_per_second=2),
        **qwen_ids(tok),
    )
    processor = tf.Qwen2_5_VLProcessor(
        tf.Qwen2VLImageProcessor(size=SIZE), tok, tf.Qwen2VLVideoProcessor(size=SIZE), template("qwen2_5_vl")
    )
    return config, processor, "<|im_end|> <|endoftext|>"


def any_gemma4(template, audio, **sizes):
    marks = {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    }
    tok = tokenizer(
        "<pad> <eos> <bos> <unk> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> "
        '<tool_call|> <|tool_response> <tool_response|> <|"|> <|video|> ' + " ".join(marks.values()),
        sentencepiece=True,
        eos="<eos>",
        pad="<pad>",
        **marks,
    )
    tok.bos_token = "<bos>"
    config = tf.Gemma4Config(
        text_config=text(
            tok,
            global_head_dim=64,
            vocab_size_per_layer_input=VOCAB,
            layer_types=["sliding_attention", "full_attention"],
            **sizes,
        ),
        audio_config=audio,
        vision_config=dict(
            SMALL, num_key_value_heads=2, head_dim=32, position_embedding_size=1024, default_output_length=280
        ),
        **ids(
            tok,
            video_token_id="<|video|>",
            eoa_token_index="<audio|>",
            **{f"{key}_id": token for key, token in marks.items()},
        ),
    )
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(),
        tok,
        tf.Gemma4VideoProcessor(),
        template("gemma4_v10"),
    )
    return config, processor, "<eos> <turn|> <|tool_response>"


def gemma4(template):
    """Shaped as the small models are, with per-layer embeddings and an audio tower."""
    audio = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "output_proj_dims": 64,
        "initializer_range": 0.2,
    }
    # At a media position transformers looks these up for the pad token, and vLLM for id 0, which the real pad has.
    return any_gemma4(template, audio, hidden_size_per_layer_input=32, pad_token_id=0)


def gemma4_moe(template):
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96}
    return any_gemma4(template, None, hidden_size_per_layer_input=0, **experts)


def internvl_with(tok, **sizes):
    config = tf.InternVLConfig(
        text_config=text(tok, model_type="qwen2", architectures=["Qwen2ForCausalLM"], **sizes),
        tie_word_embeddings=False,
        image_seq_length=4,
        vision_config=dict(SMALL, image_size=56, attention_bias=True),
        **ids(tok, image_token_id="<IMG_CONTEXT>"),
    )
    pixels = {
        "size": {"height": 56, "width": 56},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(**pixels), tok, tf.InternVLVideoProcessor(**pixels), 4, INTERNVL_TEMPLATE
    )
    return config, processor, "<|im_end|>"


def internvl(template):
    special = " ".join([CHATML, *INTERNVL_MARKS.values()])
    return internvl_with(tokenizer(special, CALLS, eos="<|im_end|>", pad="<|endoftext|>", **INTERNVL_MARKS))


FAMILIES = (gemma3, gemma4, gemma4_moe, glm4_5v, internvl, llama4, mistral3, qwen2_5_vl, qwen3_5, qwen3_5_moe)


def save(folder, config, processor, stops, **options):
    torch.manual_seed(0)
    tok = processor.tokenizer
    model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        # Some start as zeros, which would hide an image from the model, or leave its choice of experts to a tie.
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    stop_ids = tok.convert_tokens_to_ids(stops.split())
    model.generation_config = tf.GenerationConfig(eos_token_id=stop_ids, pad_token_id=tok.pad_token_id)
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)


def renamed(weights, names):
    """`names` maps a part of a weight's name to what replaces it. They are applied in order."""
    for old, new in names.items():
        weights = {key.replace(old, new): value for key, value in weights.items()}
    return {key: value.clone() for key, value in weights.items()}


def read_template(folder, name):
    return Path(folder, f"{name}.jinja").read_text(encoding="utf-8")


def main(templates, folder, *names):
    for family in FAMILIES:
        if family.__name__ in names or not names:
            save(Path(folder, family.__name__), *family(partial(read_template, templates)))
            if family is gemma3:  # vLLM expects the published names, and transformers 5 saves the tower one level up
                path = Path(folder, "gemma3/model.safetensors")
                weights = renamed(load_file(path), {"vision_tower.": "vision_tower.vision_model."})
                save_file(weights, path, metadata={"format": "pt"})


if __name__ == "__main__":
    main(*sys.argv[1:])
