"""What a trainer computes from samples of the tiny Qwen3-VL-MoE. It runs in the engine's environment, which has torch.

usage: forward_pass.py MODEL WEIGHTS... < samples.json > results.json

The processor is MODEL's. There is a list of results for each folder of WEIGHTS.
"""

import base64
import io
import json
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def forward(model, processor, sample):
    """Each token's logprob, and each position's experts as `[positions, layers, top_k]`."""
    images = [Image.open(io.BytesIO(base64.b64decode(item["url"].partition(",")[2]))) for item in sample["media"]]
    token_ids = torch.tensor([sample["token_ids"]])
    output = model(
        input_ids=token_ids,
        mm_token_type_ids=torch.tensor([sample["mm_token_type_ids"]]),
        output_router_logits=True,
        **processor.image_processor(images, return_tensors="pt"),
    )
    logits = output.logits[0, :-1] / torch.tensor(sample["temperatures"][1:])[:, None]
    logits[:, sample.get("banned", [])] = -1e9
    logprobs = -torch.nn.functional.cross_entropy(logits, token_ids[0, 1:], reduction="none")
    experts = torch.stack(output.router_logits, dim=1).topk(model.config.text_config.num_experts_per_tok).indices
    return {"logprobs": [0.0, *logprobs.tolist()], "experts": experts.tolist()}


def main(folder, *weights):
    processor, samples = AutoProcessor.from_pretrained(folder), json.load(sys.stdin)
    models = [AutoModelForImageTextToText.from_pretrained(each, dtype=torch.float32) for each in weights]
    with torch.inference_mode():
        json.dump([[forward(model, processor, sample) for sample in samples] for model in models], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
