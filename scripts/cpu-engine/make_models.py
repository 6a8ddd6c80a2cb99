"""Make tiny checkpoints with random weights and the real Qwen3 vocabulary.

usage: make_models.py TOKENIZER_FOLDER FOLDER
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

PIXELS = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
TEXT = {
    "vocab_size": 151936,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 32768,
    "initializer_range": 0.2,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 16,
    "deepstack_visual_indexes": [0],
    "initializer_range": 0.2,
}
AUDIO = {
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "output_dim": 64,
    "num_mel_bins": 128,
    "downsample_hidden_size": 32,
    "n_window": 50,
    "n_window_infer": 800,
    "initializer_range": 0.2,
}
OMNI_TOKENS = {
    "image_token": "<|image_pad|>",
    "audio_token": "<|audio_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
# A stand-in with Qwen3-Omni's placeholders. It has no tools and no reasoning.
OMNI_TEMPLATE = (
    "{%- for m in messages %}{{- '<|im_start|>' + m.role + '\\n' }}"
    "{%- if m.content is string %}{{- m.content }}{%- else %}{%- for c in m.content %}"
    "{%- if c.type == 'image' or 'image' in c or 'image_url' in c %}"
    "{{- '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{%- elif c.type == 'audio' or 'audio' in c or 'audio_url' in c %}"
    "{{- '<|audio_start|><|audio_pad|><|audio_end|>' }}"
    "{%- elif c.type == 'video' or 'video' in c %}{{- '<|vision_start|><|video_pad|><|vision_end|>' }}"
    "{%- elif 'text' in c %}{{- c.text }}{%- endif %}{%- endfor %}{%- endif %}"
    "{{- '<|im_end|>\\n' }}{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
)
GENERATION = tf.GenerationConfig(eos_token_id=[151645, 151643], pad_token_id=151643)


def save(model, processor, folder):
    model.generation_config = GENERATION
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)


def save_weights(weights, folder):
    tensors = {name: tensor.to(torch.bfloat16).contiguous().clone() for name, tensor in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def make_qwen3_vl(tokenizer_folder, folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_folder)
    config = tf.Qwen3VLMoeConfig(text_config=TEXT, vision_config=VISION, tie_word_embeddings=False)
    processor = tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**PIXELS),
        video_processor=tf.Qwen3VLVideoProcessor(**PIXELS),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    )
    save(tf.Qwen3VLMoeForConditionalGeneration(config), processor, folder)
    # vLLM expects the fused expert weights as (experts, in, out), and transformers saves (experts, out, in).
    weights = load_file(folder / "model.safetensors")
    weights |= {name: tensor.transpose(1, 2) for name, tensor in weights.items() if ".mlp.experts." in name}
    save_weights(weights, folder)


def make_qwen3_omni(tokenizer_folder, folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_folder, extra_special_tokens=OMNI_TOKENS)
    tokenizer.chat_template = OMNI_TEMPLATE
    thinker = {
        "text_config": TEXT,
        "vision_config": VISION | {"image_size": 768, "apply_vit_abs_pos_embed": True},
        "audio_config": AUDIO,
        "initializer_range": 0.2,
        "audio_token_id": 151675,
        "audio_start_token_id": 151669,
        "audio_end_token_id": 151670,
        "image_token_id": 151655,
        "video_token_id": 151656,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
        "position_id_per_seconds": 13,
    }
    config = tf.Qwen3OmniMoeConfig(enable_audio_output=False, thinker_config=thinker)
    processor = tf.Qwen3OmniMoeProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**PIXELS),
        video_processor=tf.Qwen2VLVideoProcessor(**PIXELS),
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        chat_template=OMNI_TEMPLATE,
    )
    save(tf.Qwen3OmniMoeForConditionalGeneration(config), processor, folder)


def make_bagel(tokenizer_folder, folder):
    """The understanding half only, which is all that vLLM serves. One image is 16 tokens."""
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    llm = tf.Qwen2Config(
        vocab_size=151936,
        num_key_value_heads=1,
        initializer_range=0.2,
        tie_word_embeddings=False,
        architectures=["Qwen2ForCausalLM"],
        **small,
    )
    vit = tf.SiglipVisionConfig(image_size=56, patch_size=14, vision_use_head=False, **small)
    modules = {
        "language_model": tf.Qwen2ForCausalLM(llm),
        "vit_model.vision_model": tf.SiglipVisionModel(vit),
        "connector.fc1": torch.nn.Linear(64, 64),
        "connector.fc2": torch.nn.Linear(64, 64),
    }
    weights = {
        f"{prefix}.{name.removeprefix('vision_model.')}": tensor
        for prefix, module in modules.items()
        for name, tensor in module.state_dict().items()
    }
    config = {
        "model_type": "bagel",
        "architectures": ["BagelForConditionalGeneration"],
        "visual_gen": False,
        "visual_und": True,
        "vit_max_num_patch_per_side": 4,
        "llm_config": llm.to_dict(),
        "vit_config": vit.to_dict(),
    }
    folder.mkdir(parents=True)
    save_weights(weights, folder)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = None
    for part in (tokenizer, tf.SiglipImageProcessor(size={"height": 56, "width": 56}), GENERATION):
        part.save_pretrained(folder)


def main(tokenizer_folder, folder):
    makers = {"tiny-qwen3-vl-moe": make_qwen3_vl, "tiny-qwen3-omni-moe": make_qwen3_omni, "tiny-bagel": make_bagel}
    for name, make in makers.items():
        torch.manual_seed(0)
        make(tokenizer_folder, Path(folder, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
