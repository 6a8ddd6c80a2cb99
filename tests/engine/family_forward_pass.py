"""What a trainer computes from samples of any family's checkpoint. It runs in the engine's environment.

usage: family_forward_pass.py MODEL < samples.json > results.json
"""

import base64
import io
import json
import re
import sys

import av
import numpy as np
import soundfile
import torch
import transformers as tf
from PIL import Image


def media_inputs(processor, sample):
    """All that the processor makes of the sample's files, except their tokens."""
    files = {"image": [], "video": [], "audio": []}
    for item in sample["media"]:
        files[item["modality"]].append(io.BytesIO(base64.b64decode(item["url"].partition(",")[2])))
    options = {"text": "".join(getattr(processor, item["modality"] + "_token") for item in sample["media"])}
    if files["image"]:
        options["images"] = [[Image.open(file) for file in files["image"]]]
    if files["video"]:
        frames = [[frame.to_ndarray(format="rgb24") for frame in av.open(file).decode()] for file in files["video"]]
        facts = [{"total_num_frames": len(each), "fps": 2, "frames_indices": [*range(len(each))]} for each in frames]
        options |= {"videos": list(map(np.stack, frames)), "video_metadata": facts, "do_sample_frames": False}
    if files["audio"]:
        options["audio"] = [soundfile.read(file, dtype="float32")[0] for file in files["audio"]]
    inputs = dict(processor(**options, return_tensors="pt").to(torch.float32))
    for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = torch.tensor([sample["mm_token_type_ids"]])
    return {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}


def watch_routers(model):
    """A table that each forward pass fills: for each layer that has a router, the experts of each position."""
    chosen = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):

            def keep(router, _, outputs, layer=re.search(r"layers\.(\d+)\.", name)[1]):  # noqa: B008
                indices = [output for output in outputs if not output.is_floating_point()]
                chosen[layer] = (indices[0] if indices else outputs[-1].topk(router.top_k).indices).tolist()

            module.register_forward_hook(keep)
    return chosen


def forward(model, processor, sample):
    """Each token's logprob."""
    token_ids = torch.tensor([sample["token_ids"]])
    inputs = media_inputs(processor, sample) if sample["media"] else {}
    if model.config.model_type == "internvl":  # it has one token for all embeddings, where vLLM gives video its own
        token_ids[0, torch.tensor(sample["mm_token_type_ids"] or [0]).nonzero()] = model.config.image_token_id
    if model.config.model_type == "gemma3" and inputs:
        # On a GPU an image's tokens also attend to those after them. vLLM's CPU attention has no such mask.
        inputs["token_type_ids"] = torch.zeros_like(token_ids)
    if (
        model.config.model_type == "glm4v_moe" and inputs
    ):  # it would put an image's embeddings into a video's frames too
        types = inputs["mm_token_type_ids"][..., None]
        model.model.get_placeholder_mask = lambda *_, **__: (types == 1, types == 2)
    logits = model(input_ids=token_ids, **inputs).logits[0, :-1]
    logits[:, sample["banned"]] = -1e9  # no placeholder is sampled, and with 512 tokens that shows
    return [0.0, *(-torch.nn.functional.cross_entropy(logits, token_ids[0, 1:], reduction="none")).tolist()]


def main(folder):
    has_media = hasattr(tf.AutoConfig.from_pretrained(folder), "vision_config")
    auto = tf.AutoModelForImageTextToText if has_media else tf.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(folder, mistral_format=False) if has_media else None
    experts = watch_routers(model)
    with torch.inference_mode():
        results = [
            {"logprobs": forward(model, processor, sample), "experts": dict(experts)} for sample in json.load(sys.stdin)
        ]
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
