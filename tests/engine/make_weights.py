"""Weights that a trainer might send to the tiny Qwen3-VL-MoE. It runs in the engine's environment, which has torch.

usage: make_weights.py MODEL FOLDER

FOLDER gets `step-N`, a whole checkpoint, `lora-N`, and `merged-N`, which is MODEL with that LoRA added in. It also gets
two that vLLM fails on inside a layer: `wrong-shape`, with its experts transposed, and `stray-tensor`.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")


def save(weights, model, folder):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")


def save_lora(base, folder):
    """Returns the merged weights."""
    lora, merged = {}, dict(base)
    for name, weight in base.items():
        module = name.removesuffix(".weight")
        if "language_model" in name and module.endswith(TARGETS):
            down, up = 0.1 * torch.randn(RANK, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], RANK)
            lora |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
            merged[name] = weight.float() + up @ down
    folder.mkdir()
    save_file(lora, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def main(model, folder):
    torch.manual_seed(0)
    base = load_file(model / "model.safetensors")
    for number in (1, 2):
        step = {name: tensor + 0.03 * torch.randn_like(tensor) for name, tensor in base.items()}
        save(step, model, folder / f"step-{number}")
        save(save_lora(base, folder / f"lora-{number}"), model, folder / f"merged-{number}")
    experts = {name: tensor.mT for name, tensor in step.items() if ".mlp.experts." in name}
    save(step | experts, model, folder / "wrong-shape")
    stray = {"model.language_model.layers.1.self_attn.l_proj.weight": torch.zeros(1, dtype=torch.bfloat16)}
    save(step | stray, model, folder / "stray-tensor")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
