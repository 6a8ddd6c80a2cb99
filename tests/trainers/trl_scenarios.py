"""Runs in TRL's environment, beside a service: `trl_scenarios.py MODEL SCENARIO...`.

It prints one line of JSON with what each scenario saw, and test_trl.py judges that. Starting TRL takes longer than any
scenario does, so they share a process.
"""

import asyncio
import copy
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import AsyncGRPOConfig, GRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

from tests.support.paths import MODELS, ROOT
from turnbridge.client import AsyncClient, Client, user
from turnbridge.trainers.trl import EpisodeTrainer
from turnbridge.trainers.trl_async import EpisodeLoop

MODEL = sys.argv[1]
TEMPERATURE = 0.7
ALLOWED = [40, 50, 60]
# The service bans the two media placeholders, which in a vocabulary of 300 moves every logprob by almost 0.01.
# Allowing only the other tokens gives the trainer the same choice, and so the same logprobs to the last digits.
NO_PLACEHOLDERS = {"allowed_token_ids": list(range(7, 291))}
GAP = "sampling/sampling_logp_difference/max"
ROWS = Dataset.from_list(
    [{"colour": colour, "image": Image.new("RGB", (64, 64), colour)} for colour in ("red", "blue")]
)
client = Client()


class Varied:
    """The rollouts of a group have 1, 2, 3 and 0 samples, and the rewards 0, 1, 4 and none."""

    def __init__(self):
        self.count = 0

    async def __call__(self, rollout, row):
        kind, self.count = self.count % 4, self.count + 1
        first = await rollout.turn("Colour?")
        if kind >= 1:  # a fork, with an image in the middle of one branch and a choice among few tokens in the other
            await rollout.turn(user("Colour?", row["image"]), parent=first)
            await rollout.turn("red", parent=first, allowed_token_ids=ALLOWED)
        if kind >= 2:
            await rollout.turn(user(Image.new("RGB", (96, 64), "green"), row["image"]), parent=None)
        if kind == 3:
            await rollout.finish(failed=True)
        return kind**2


def trainer_for(episode, model=MODEL, kind=EpisodeTrainer, config=None, **arguments):
    defaults = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 3}
    defaults |= {"temperature": TEMPERATURE, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"bf16": False, "use_cpu": True, "lr_scheduler_type": "constant", "learning_rate": 0.01}
    defaults["generation_kwargs"] = NO_PLACEHOLDERS
    args = GRPOConfig(f"out-{os.urandom(4).hex()}" if "RANK" not in os.environ else "out", **defaults | (config or {}))
    return kind(model, episode, args=args, train_dataset=ROWS, **arguments)


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def samples_of(trainer):
    return list(client.samples(metadata={"run": trainer.run_name}))


def leftovers(trainer):
    rollouts = [*client.rollouts(metadata={"run": trainer.run_name})]
    return {"rollouts": len(rollouts), "folders": len([*Path(trainer.args.output_dir).glob("trl-*")])}


def plain_logprobs(model, processor, sample):
    """One sample alone, through transformers' own forward pass, with none of the plug-in's code."""
    ids, inputs = torch.tensor(sample.token_ids)[None].long(), {}
    if sample.media:
        inputs = processor.image_processor(sample.images(), return_tensors="pt")
        inputs["mm_token_type_ids"] = torch.tensor(sample.mm_token_type_ids)[None].long()
    logits = model(ids, **inputs).logits[0, :-1] / TEMPERATURE
    banned = torch.zeros_like(logits, dtype=torch.bool)
    for turn in sample.turn_spans:
        if allowed := turn.sampling.allowed_token_ids:
            banned[turn.first_sampled - 1 : turn.end - 1] = True
            banned[turn.first_sampled - 1 : turn.end - 1, allowed] = False
    logprobs = logits.masked_fill(banned, -torch.inf).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return logprobs[torch.tensor(sample.mask[1:])]


def plain_gradient(model, samples, is_corrected):
    """GRPO by the book: each rollout's mean over its tokens, times its advantage and its importance ratio."""
    processor, rollouts = AutoProcessor.from_pretrained(MODEL), {}
    for sample in samples:
        rollouts.setdefault(sample.rollout, []).append(sample)
    for own in rollouts.values():
        rewards = [each[0].reward for each in rollouts.values() if each[0].group == own[0].group]
        advantage = (own[0].reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)
        logprobs = torch.cat([plain_logprobs(model, processor, sample) for sample in own])
        ratio = np.exp(logprobs.sum().item() - sum(sample.logprobs[sample.mask].sum() for sample in own))
        weight = min(ratio, 3.0) if is_corrected else 1.0
        (-advantage * weight * logprobs.mean() / 8).backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def one_step(model, is_corrected=True, **arguments):
    """A step of plain SGD at rate 1 moves the weights by exactly the gradient."""
    before, processes = copy.deepcopy(model), int(os.environ.get("WORLD_SIZE", 1))
    config = {"generation_kwargs": None}  # so that only some turns choose among few tokens
    config |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "loss_type": "grpo"}
    config |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8 // processes}
    config |= {
        "vllm_importance_sampling_mode": "sequence_truncate",
        "vllm_importance_sampling_correction": is_corrected,
    }
    trainer = trainer_for(Varied(), model, config=config, keep_rollouts=True, **arguments)
    trainer.train()
    samples = samples_of(trainer)
    taken = torch.cat([(old - new).flatten() for old, new in zip(before.parameters(), model.parameters(), strict=True)])
    expected = plain_gradient(before, samples, is_corrected)
    return {
        "error": ((taken - expected).norm() / expected.norm()).item(),
        "gap": logged(trainer, GAP)[0],
        "reward": logged(trainer, "reward")[0],
        "num_samples": sorted(sample.num_samples for sample in samples if sample.index == 0),
    }


def gradient():
    return one_step(AutoModelForImageTextToText.from_pretrained(MODEL))


class KeepsOldWeights(EpisodeTrainer):
    def update_policy(self):
        client.set_policy(self.state.global_step, path=MODEL)


def other_weights():
    model = AutoModelForImageTextToText.from_pretrained(MODEL)
    model.lm_head.weight.data *= 1.2
    return model


def off_policy():
    return {
        "corrected": one_step(other_weights(), kind=KeepsOldWeights),
        "uncorrected": one_step(other_weights(), is_corrected=False, kind=KeepsOldWeights),
    }


def steps():
    """With a reference model, two passes over each batch, evaluation, a reward function, and a resumed run."""
    seen = []

    def length(completions, samples, colour, image, **_):
        seen.append({"roles": [[message["role"] for message in each] for each in completions]})
        seen[-1] |= {"num_samples": list(map(len, samples)), "columns": [len(colour), len(image)]}
        return [1.0] * len(completions)

    config = {"max_steps": 4, "beta": 0.1, "num_iterations": 2, "save_strategy": "steps", "save_steps": 2}
    config |= {"reward_weights": [10.0], "per_device_eval_batch_size": 4, "log_completions": True}
    trainer = trainer_for(Varied(), config=config, reward_funcs=length, eval_dataset=ROWS)
    trainer.train()
    found = {"gaps": logged(trainer, GAP), "rewards": logged(trainer, "reward"), "seen": seen[0]}
    found["gaps"].append(trainer.evaluate()[f"eval_{GAP}"])
    found |= {"version": client.policy()[0].version, "left": leftovers(trainer)}
    resumed = trainer_for(Varied(), config=config | {"max_steps": 3}, reward_funcs=length, keep_rollouts=True)
    resumed.train(f"{trainer.args.output_dir}/checkpoint-2")
    versions = {span.version for sample in samples_of(resumed) for span in sample.weight_versions}
    return found | {"resumed": {"versions": sorted(versions), "gap": logged(resumed, GAP)[-1]}}


def lora():
    client.set_policy("base", path=MODEL)
    peft_config = LoraConfig(r=4, lora_alpha=64, target_modules=["q_proj", "v_proj", "o_proj"])
    trainer = trainer_for(Varied(), config={"max_steps": 3}, peft_config=peft_config, keep_rollouts=True)
    trainer.train()
    samples, base = samples_of(trainer), AutoModelForImageTextToText.from_pretrained(MODEL)
    from_base = plain_logprobs(base, trainer.processing_class, samples[-1]).detach() - torch.tensor(
        samples[-1].logprobs[samples[-1].mask]
    )
    return {
        "gaps": logged(trainer, GAP),
        "gap_to_base": from_base.abs().max().item(),
        "num_adapters": len({sample.adapter for sample in samples} - {None}),
        "folders": leftovers(trainer)["folders"],
    }


def failures():
    async def raises(rollout, row):
        if row["colour"] == "red":
            raise KeyError("the environment broke")
        await asyncio.sleep(600)

    async def forgets_reward(rollout, row):
        await rollout.turn("Colour?")

    def interrupted():
        signals = [signal.SIGINT]

        async def episode(rollout, row):
            if signals:
                os.kill(os.getpid(), signals.pop())
            await asyncio.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        return episode

    trainers = {
        "raises": trainer_for(raises),
        "interrupted": trainer_for(interrupted()),
        "no_reward": trainer_for(forgets_reward),
        "top_p": trainer_for(Varied(), config={"top_p": 0.9}),
        "gap": trainer_for(Varied(), other_weights(), KeepsOldWeights, max_logprob_gap=0.001),
    }
    found = {}
    for name, trainer in trainers.items():
        try:
            trainer.train()
        except (Exception, KeyboardInterrupt) as error:
            found[name] = {"error": repr(error), "step": trainer.state.global_step, **leftovers(trainer)}
    return found


def moe():
    """vLLM serves this checkpoint as it is, so the weights that the trainer sends must equal it."""
    folder, found = MODELS / "tiny-qwen3-vl-moe", {}

    class Reader(AsyncClient):
        async def set_policy(self, version, path, adapter):
            sent, served = load_file(path / "model.safetensors"), load_file(folder / "model.safetensors")
            found.update({name: torch.equal(sent[name].float(), tensor.float()) for name, tensor in served.items()})

    trainer_for(Varied(), str(folder), client=Reader()).update_policy()
    return found


def example():
    sys.argv[1:] = [MODEL, "3"]
    trainer = runpy.run_path(str(ROOT / "examples/trl/train.py"), run_name="__main__")["trainer"]
    return {"gaps": logged(trainer, GAP), "left": leftovers(trainer)}


async def forks(rollout, row):
    first = await rollout.turn(row["question"])
    await rollout.turn("red", parent=first)
    await rollout.turn("blue", parent=first)
    return first.token_ids[-1]


class Loop(EpisodeLoop):
    episode = forks
    keep_rollouts = True


def described(ids, mask, logprobs, score):
    return [ids.tolist(), mask.astype(int).tolist(), logprobs[mask == 1].astype("f4").tolist(), score]


def async_loop():
    """The worker and its process are TRL's own. This function takes the trainer's part."""
    client.set_policy("base", path=MODEL)
    config = {"num_generations": 4, "max_completion_length": 3, "max_concurrent_rollouts": 4}
    config |= {"vllm_server_base_url": os.environ["ENGINE_URL"], "temperature": TEMPERATURE}
    tokenizer = AutoProcessor.from_pretrained(MODEL).tokenizer
    worker = AsyncRolloutWorker(
        AsyncGRPOConfig("out", bf16=False, use_cpu=True, **config),
        loop_cls=Loop,
        model_name=MODEL,
        dataset=Dataset.from_list([{"question": "Colour?"}]),
        reward_funcs=[],
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
    )
    rows, began = [], time.time()
    worker.start()
    try:
        while sum(row.model_version == 1 for row in rows) < 8:
            worker.check_health(600)
            if not worker.rollout_buffer.empty() and not isinstance(row := worker.rollout_buffer.get(), int):
                rows.append(row)
                worker.update_model_version(1)
            time.sleep(0.01)
    finally:
        worker.stop()
    kept = [summary for summary in client.rollouts(failed=False, finished=True) if summary.created_at > began]
    samples = list(client.samples(kept))

    def group_of(rows, group_id):
        own = [row for row in rows if row.group_id == group_id]
        name = next(sample.group for sample in samples if sample.group.endswith(f"-{group_id}"))
        stored = [sample for sample in samples if sample.group == name]
        return {
            "rows": sorted(described(r.input_ids, r.completion_mask, r.old_log_probs, r.advantage) for r in own),
            "samples": sorted(described(s.token_ids, s.mask, s.logprobs, s.reward) for s in stored),
            "best": sorted(r.sampler_ids[r.completion_mask == 1].tolist() for r in own),
            "best_stored": sorted(s.top_logprobs.ids[s.mask[s.sampled]].tolist() for s in stored),
            "versions": sorted({span.version for sample in stored for span in sample.weight_versions}),
        }

    return [group_of(rows, row.group_id) for row in (rows[0], rows[-1])]


if __name__ == "__main__":
    results = {name: globals()[name]() for name in sys.argv[2:]}
    if os.environ.get("RANK", "0") == "0":
        print(f"\nRESULTS {json.dumps(results)}", flush=True)
