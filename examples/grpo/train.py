"""GRPO on a Qwen3-VL MoE: rollouts through turnbridge, steps in plain PyTorch, and new weights into vLLM.

It prints one line of JSON for each step. `examples/grpo/run` starts the service, runs this and plots those lines.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time

import torch
from safetensors.torch import save_file
from task import COLOURS, play_groups
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoProcessor

from turnbridge.client import AsyncClient


def batch(samples, field):
    return pad_sequence([torch.from_numpy(getattr(sample, field)) for sample in samples], batch_first=True)


def trainer_logprobs(model, processor, samples, answer_ids):
    """The logprobs of the tokens in the loss mask, flat. The ids go in as they are: nothing is tokenised again."""
    token_ids, mask = batch(samples, "token_ids").long(), batch(samples, "mask")
    pixels = processor.image_processor([image for sample in samples for image in sample.images()], return_tensors="pt")
    hidden = model.model(token_ids, mm_token_type_ids=batch(samples, "mm_token_type_ids").long(), **pixels)
    # The sampler's logprobs are taken after `allowed_token_ids` and temperature, so the trainer's must be too.
    logits = hidden.last_hidden_state[:, :-1][mask[:, 1:]] @ model.lm_head.weight[answer_ids].T
    logprobs = (logits / batch(samples, "temperatures")[mask, None].float()).log_softmax(-1)
    return logprobs[token_ids[mask, None] == torch.tensor(answer_ids)]


def grpo_loss(logprobs, sampler_logprobs, samples, group_size):
    rewards = torch.tensor([sample.reward for sample in samples]).view(-1, group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    advantages = advantages.flatten().repeat_interleave(batch(samples, "mask").sum(1))
    ratios = (logprobs - sampler_logprobs).exp()
    return -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()


async def publish(model, client, version):
    # vLLM reads fused expert weights as (experts, in, out), and transformers holds them as (experts, out, in).
    weights = {name: w.mT.contiguous() if ".mlp.experts." in name else w for name, w in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, f"{folder}/model.safetensors")
        await client.set_policy(version, path=folder)  # if the load fails, this raises and the engine takes no turns


async def train(args):
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(args.model)
    answer_ids = processor.tokenizer.convert_tokens_to_ids(list(COLOURS))
    for table in (model.get_input_embeddings(), model.lm_head):  # nearly all of a tiny model's weights
        table.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    client, rng = AsyncClient(args.url), random.Random(args.seed)
    await client.wait_until_ready()
    await publish(model, client, 0)
    for step in range(args.steps):
        began = time.monotonic()
        samples = await play_groups(client, rng, answer_ids, args.groups, args.group_size)
        logprobs = trainer_logprobs(model, processor, samples, answer_ids)
        sampler_logprobs = batch(samples, "logprobs")[batch(samples, "mask")]
        optimizer.zero_grad()
        grpo_loss(logprobs, sampler_logprobs, samples, args.group_size).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        await publish(model, client, step + 1)
        gaps = (logprobs.detach() - sampler_logprobs).abs()
        line = {
            "step": step,
            "reward": sum(sample.reward for sample in samples) / len(samples),
            "mean_gap": gaps.mean().item(),
            "max_gap": gaps.max().item(),
            "versions": sorted({span.version for sample in samples for span in sample.weight_versions}),
            "seconds": round(time.monotonic() - began, 1),
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the checkpoint that the engine serves")
    parser.add_argument("--url", help="the service")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(train(parser.parse_args()))
