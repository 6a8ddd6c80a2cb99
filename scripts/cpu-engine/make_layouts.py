"""Make tiny checkpoints that are not laid out as transformers saves them: with Mistral's files, or their own code.

usage: make_layouts.py TEMPLATES QWEN3_TOKENIZER FOLDER [NAME...]

The code that these checkpoints bring is a stand-in, from remote_code/. Where transformers cannot load a checkpoint's
weights, the subfolder `twin` has the same ones under transformers' names.
"""

import json
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import torch
import transformers as tf
from make_families import (
    INTERNVL_MARKS,
    MISTRAL_TOKENS,
    SMALL,
    TEXT,
    internvl_with,
    mistral3_with,
    read_template,
    renamed,
    save,
)
from safetensors.torch import load_file, save_file

REMOTE_CODE = Path(__file__).with_name("remote_code")
NUM_RANKS = 4000
MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
KIMI_SPECIAL = "[BOS] [EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> [UNK] [PAD]"
KIMI_MARKUP = """
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|>
    <|tool_call_end|>
"""


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def tekken():
    """The first ranks of Mistral's real vocabulary, which its library ships, as a tokenizer of version 13."""
    found = json.loads(files("mistral_common").joinpath("data/tekken_240911.json").read_text(encoding="utf-8"))
    sizes = {"num_vocab_tokens": NUM_RANKS, "default_vocab_size": NUM_RANKS + 96, "default_num_special_tokens": 96}
    special = [{"rank": at, "token_str": token, "is_control": True} for at, token in enumerate(MISTRAL_TOKENS.split())]
    return {
        "config": found["config"] | sizes | {"version": "v13"},
        "vocab": found["vocab"][:NUM_RANKS],
        "special_tokens": special,
    }


def mistral_params():
    sizes = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 1}
    return sizes | {"vocab_size": NUM_RANKS + 96, "rope_theta": 1e4, "norm_eps": 1e-6, "max_position_embeddings": 32768}


def mistral_only(folder, templates, qwen3):
    """A text model with Mistral's files alone, so with no chat template."""
    model = tf.MistralForCausalLM(tf.MistralConfig(**TEXT | {"vocab_size": NUM_RANKS + 96}, sliding_window=None))
    model.to(torch.bfloat16).save_pretrained(folder / "twin")
    weights = model.state_dict()
    for name in [name for name in weights if "q_proj" in name or "k_proj" in name]:
        # Mistral rotates neighbouring features together, and transformers the two halves of a head.
        weights[name] = weights[name].view(-1, 2, 16, 64).transpose(1, 2).reshape(-1, 64)
    save_file(renamed(weights, MISTRAL_NAMES), folder / "consolidated.safetensors")
    write_json(folder / "params.json", mistral_params())
    write_json(folder / "tekken.json", tekken())


def mistral_both(folder, templates, qwen3):
    """Mistral's files beside transformers', as Mistral publishes most models. Only the second set has real weights."""
    folder.mkdir(parents=True)
    write_json(folder / "tekken.json", tekken())
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tok = tf.TokenizersBackend.from_pretrained(folder, **marks)
    template = read_template(templates, "mistral_medium_3_5")
    # In shards, since their index is what keeps vLLM from also loading consolidated.safetensors.
    save(folder, *mistral3_with(tok, template, vocab_size=len(tok)), max_shard_size="800KB")
    save_file({"unused": torch.zeros(1)}, folder / "consolidated.safetensors")
    write_json(folder / "params.json", mistral_params())


def kimi_k2(folder, templates, qwen3):
    """DeepSeek-V3's architecture with a dense first layer, and a tiktoken tokenizer that only its own code loads."""
    tokens = dict(enumerate((KIMI_SPECIAL + KIMI_MARKUP).split(), start=NUM_RANKS))
    attention = {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
    }
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "n_group": 1}
    config = tf.DeepseekV3Config(
        **SMALL | attention | experts | {"num_hidden_layers": 3, "num_attention_heads": 1},
        vocab_size=NUM_RANKS + 256,
        num_key_value_heads=1,  # with more heads, the CPU engine's rotary kernel misreads this attention's queries
        topk_group=1,
        first_k_dense_replace=1,
        bos_token_id=NUM_RANKS,
        eos_token_id=NUM_RANKS + 2,
    )
    tf.DeepseekV3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "twin")
    shutil.copy(folder / "twin/model.safetensors", folder)
    own = {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    own["auto_map"] = {"AutoConfig": "configuration_kimi.KimiConfig"}
    write_json(folder / "config.json", json.loads((folder / "twin/config.json").read_text()) | own)
    ranks = [f"{token['token_bytes']} {token['rank']}\n" for token in tekken()["vocab"]]
    (folder / "tiktoken.model").write_text("".join(ranks))
    added = {id: {"content": token, "special": token in KIMI_SPECIAL} for id, token in tokens.items()}
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
    }
    write_json(folder / "tokenizer_config.json", tokenizer)
    shutil.copy(REMOTE_CODE / "kimi.jinja", folder / "chat_template.jinja")
    for name in ("configuration_kimi.py", "tokenization_kimi.py"):
        shutil.copy(REMOTE_CODE / name, folder)


def internvl_chat(folder, templates, qwen3):
    """The original InternVL. Its placeholders, `<image>` and `<video>`, are plain text in Qwen's real vocabulary."""
    marks = INTERNVL_MARKS | {"video_token": "<|video_pad|>"}
    tok = tf.AutoTokenizer.from_pretrained(qwen3, extra_special_tokens=marks)
    config, processor, stops = internvl_with(tok, vocab_size=151936)
    save(folder / "twin", config, processor, stops)

    weights = load_file(folder / "twin/model.safetensors")
    for query in [name for name in weights if name.startswith("vision_tower") and ".q_proj." in name]:
        parts = [weights.pop(query.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        weights[query.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    names = {
        "vision_tower": "vision_model",
        "cls_token": "class_embedding",
        "position_embeddings": "position_embedding",
        "patch_embeddings.projection": "patch_embedding",
        "encoder.layer.": "encoder.layers.",
        "attention.projection_layer": "attn.proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_": "ls",
        "multi_modal_projector.layer_norm": "mlp1.0",
        "multi_modal_projector.linear_1": "mlp1.1",
        "multi_modal_projector.linear_2": "mlp1.3",
    }
    save_file(renamed(weights, names), folder / "model.safetensors", metadata={"format": "pt"})
    vision = SMALL | {"image_size": 56, "patch_size": 14, "qkv_bias": True, "qk_normalization": False}
    vision |= {"hidden_act": "gelu", "norm_type": "layer_norm", "layer_norm_eps": 1e-6, "initializer_factor": 1.0}
    own = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": config.text_config.to_dict(),
        "vision_config": vision,
        **{"force_image_size": 56, "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1},
        **{"dynamic_image_size": True, "use_thumbnail": True, "min_dynamic_patch": 1, "max_dynamic_patch": 12},
    }
    write_json(folder / "config.json", own)
    shutil.copy(REMOTE_CODE / "configuration_internvl_chat.py", folder)
    tok = tf.AutoTokenizer.from_pretrained(qwen3)
    tok.add_tokens(["<img>", "</img>", "<IMG_CONTEXT>"], special_tokens=True)
    assert all(tok.vocab[token] == processor.tokenizer.vocab[token] for token in marks.values())
    tok.chat_template = processor.chat_template.replace("<IMG_CONTEXT>", "<image>")
    tok.save_pretrained(folder)


def main(templates, qwen3, folder, *names):
    for make in (mistral_only, mistral_both, kimi_k2, internvl_chat):
        if make.__name__ in names or not names:
            torch.manual_seed(0)
            make(Path(folder, make.__name__), templates, qwen3)


if __name__ == "__main__":
    main(*sys.argv[1:])
