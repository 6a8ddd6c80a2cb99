"""TRL's `GRPOTrainer`, with rollouts that the user's episode function plays through the service.

TRL holds one row for each rollout, and a rollout can have several samples. So the row that TRL gets is a stand-in:
its completion is the trained tokens of all the samples, end to end. Advantages, importance ratios and every loss type
then treat a rollout as one sequence. Only the forward pass runs the real samples, and it picks those tokens out.
"""

import asyncio
import secrets
import shutil
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, is_peft_model
from PIL.Image import Image
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback
from trl import GRPOTrainer

from turnbridge.client import AsyncClient, Sample
from turnbridge.client.sync_client import Runner
from turnbridge.trainers.episode import CLEAN_UP_SECONDS, Episode, Row, play
from turnbridge.trainers.trl_rollouts import NO_PROMPT, Branch, Options, branches_of, completion_of, rollout_options

T = TypeVar("T")

_GAP = "sampling/sampling_logp_difference/mean"


class _Samples(list[Sample]):
    def __repr__(self) -> str:  # TRL prints a reward function's arguments in a warning
        return f"<{len(self)} samples>"


class _Played(list[Image]):
    """A rollout's images, with its branches attached. TRL hands each row's images to the forward pass as they are."""

    def __init__(self, branches: list[Branch]) -> None:
        self.branches = [(branch, branch.sample.images()) for branch in branches]
        super().__init__(self.branches[-1][1] if branches else ())

    def __reduce__(self) -> tuple[Any, ...]:  # for TRL's logs, which other processes send only the images to
        return list, (list(self),)

    def trained(self, field: str) -> list[Any]:
        return [
            value for branch, _ in self.branches for value in getattr(branch.sample, field)[branch.positions].tolist()
        ]


def episode_reward(samples: list[list[Sample]], **_: Any) -> list[float | None]:
    """What the episodes returned, as one of TRL's reward functions."""
    return [each[0].reward if each else None for each in samples]


class _Steps(TrainerCallback):
    """Notes when the weights change, and stops a step whose samples the model does not reproduce."""

    def __init__(self, max_gap: float | None) -> None:
        self.max_gap = max_gap
        self.gaps: list[float] = []
        self.has_new_weights = True

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        gap, self.gaps = float(np.mean(self.gaps or [0.0])), []
        if self.max_gap is not None and not gap <= self.max_gap:
            raise RuntimeError(
                f"The trainer's logprobs are {gap:.3g} from the sampler's on average, above max_logprob_gap "
                f"({self.max_gap:g}). Check that the engine serves this model, with the same image settings."
            )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.has_new_weights = True

    # A checkpoint may have been loaded by now: one to resume from, or the best.
    on_train_begin = on_train_end = on_step_end


class EpisodeTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that calls `await episode(rollout, row)` for each generation. docs/trl.md describes it.

    `options` go to `client.create`. `weights_dir` must be a folder that the engines can read under the same path.
    With `keep_rollouts`, rollouts stay in the service. Other arguments are `GRPOTrainer`'s.
    """

    def __init__(
        self,
        model: Any,
        episode: Episode,
        *,
        client: AsyncClient | None = None,
        options: Options | None = None,
        weights_dir: str | Path | None = None,
        keep_rollouts: bool = False,
        max_logprob_gap: float | None = 0.5,
        reward_funcs: Any = None,
        **arguments: Any,
    ) -> None:
        _check_arguments(arguments)
        others = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs] if reward_funcs else []
        super().__init__(model, reward_funcs=list(others) or [episode_reward], **arguments)
        if others:  # added afterwards, so that `reward_weights` has one entry for each of the user's own
            self.reward_funcs.append(episode_reward)
            self.reward_func_names.append(episode_reward.__name__)
            self.reward_processing_classes.append(None)
            self.reward_weights: torch.Tensor = torch.cat([self.reward_weights, torch.ones(1)])
        self.episode, self.client = episode, client or AsyncClient()
        self.rollout_func = self._stand_in_rows
        self.run_name: str = broadcast_object_list([f"trl-{secrets.token_hex(4)}"])[0]
        self._options, self._keep_rollouts = options or {}, keep_rollouts
        self._has_other_rewards = bool(others)
        self._weights_dir = Path(weights_dir or self.args.output_dir).resolve()
        self._adapter_dir: Path | None = None
        self._num_updates = self._num_batches = 0
        self._samples: list[_Samples] = []
        self._played: list[_Played] = []
        self._hidden_columns: dict[str, list[Any]] = {}
        self._steps = _Steps(max_logprob_gap)
        self.add_callback(self._steps)
        self._runner = Runner()  # one event loop for the whole run, so that episodes can share connections
        if not self.args.vllm_importance_sampling_correction:
            # TRL measures the logprob gap only as it corrects for it, so let it correct by a factor of exactly 1.
            self.vllm_importance_sampling_correction, self.vllm_importance_sampling_mode = True, "token_truncate"
            self.vllm_importance_sampling_clip_min = self.vllm_importance_sampling_clip_max = 1.0

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the episodes' loop. Ctrl-C cancels it, and lets it clean up."""
        ended = threading.Event()

        async def watched() -> T:
            try:
                return await work
            finally:
                await self.client.close()  # only its connections, which would idle until the next step
                ended.set()

        try:
            return self._runner.run(watched())
        except KeyboardInterrupt:
            ended.wait(CLEAN_UP_SECONDS)
            raise

    # The policy

    def update_policy(self) -> None:
        """Give the engines the model's weights, named by the step. Every process calls it, before rollouts need it."""
        self._num_updates += 1
        name = f"{self.run_name}-{self._num_updates}"
        folder, adapter = self._weights_dir / name, name if is_peft_model(self.model) else None
        unused: Path | None = folder
        try:
            self.save_model(str(folder), _internal_call=True)  # the flag keeps it from pushing to the Hub
            self.accelerator.wait_for_everyone()
            if self.accelerator.is_main_process:
                if not adapter:
                    _match_vllm_layout(folder, self.model.config)
                self.wait_for(self.client.set_policy(self.state.global_step, path=folder, adapter=adapter))
            if adapter:  # vLLM reads a LoRA's files again while it serves it
                unused, self._adapter_dir = self._adapter_dir, folder
        finally:
            if unused and self.accelerator.is_main_process:
                shutil.rmtree(unused, ignore_errors=True)
        self.accelerator.wait_for_everyone()

    # Rollouts

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if self._steps.has_new_weights:
            self.update_policy()
            self._steps.has_new_weights = False
        self._samples = self.wait_for(self._play_all(inputs))
        modalities = {"image"} if self._is_vlm else set()
        self._played = [_Played(branches_of(samples, self.temperature, modalities)) for samples in self._samples]
        # TRL would put a row's images into its prompt. Only the episode decides what the model sees.
        self._hidden_columns = {key: [row[key] for row in inputs] for key in ("image", "images") if key in inputs[0]}
        shown = [{key: value for key, value in row.items() if key not in self._hidden_columns} for row in inputs]
        return super()._generate_and_score_completions([{"prompt": list(NO_PROMPT)} | row for row in shown])

    async def _play_all(self, rows: list[dict[str, Any]]) -> list[_Samples]:
        """TRL repeats each row once for each generation, and a group can span processes."""
        self._num_batches += 1
        size = self.num_generations if self.model.training else self.num_generations_eval
        first = self.accelerator.process_index * len(rows)
        tasks = [asyncio.create_task(self._play(row, at // size, size)) for at, row in enumerate(rows, first)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)  # each deletes its rollout
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error:
                raise error
        return [task.result() for task in tasks]

    async def _play(self, row: Row, group: int, group_size: int) -> _Samples:
        metadata = {"run": self.run_name, "step": self.state.global_step, "eval": not self.model.training}
        options = rollout_options(self.args, self._options, row)
        options |= {
            "group": f"{self.run_name}-{self._num_batches}-{group}",
            "group_size": group_size,
            "metadata": metadata | (options.get("metadata") or {}),
        }
        wanted = {"keep": self._keep_rollouts, "messages": self._has_other_rewards or self.log_completions}
        samples = await play(self.client, self.episode, row, options, routed_experts=False, **wanted)
        if samples and samples[0].reward is None and not self._has_other_rewards:
            raise ValueError("An episode gave no reward. Return one, or give the trainer reward_funcs.")
        expected = str(self.state.global_step)
        if others := {span.version for sample in samples for span in sample.weight_versions} - {expected}:
            raise RuntimeError(
                f"A rollout was sampled by version {min(others)!r}, and not by this trainer's {expected!r}. "
                "Is something else updating the engine?"
            )
        return _Samples(samples)

    def _stand_in_rows(self, *_: Any) -> dict[str, list[Any]]:
        """TRL's `rollout_func`. A rollout with nothing to train on gets one masked token."""
        pad = [self._tokenizer.pad_token_id]
        completions = [played.trained("token_ids") for played in self._played]
        return self._hidden_columns | {
            "prompt_ids": [
                each[0].token_ids[: each[0].prompt_length].tolist() if each else pad for each in self._samples
            ],
            "completion_ids": [ids or pad for ids in completions],
            "env_mask": [[1] * len(ids) or [0] for ids in completions],
            "logprobs": [played.trained("logprobs") or [0.0] for played in self._played],
            "samples": self._samples,
        }

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        # With prompts that are plain text, TRL only decodes the completions. It could not parse a stand-in as a reply.
        prompt_ids, ids, mask, texts, logprobs, _, columns, _ = super()._generate([""] * len(prompts))
        completions = texts if isinstance(prompts[0], str) else list(map(completion_of, self._samples))
        return prompt_ids, ids, mask, completions, logprobs, None, columns, self._played

    def _calculate_rewards(self, *arguments: Any) -> torch.Tensor:
        """A failed rollout has no samples. With no reward, it stays out of its group's mean."""
        rewards = super()._calculate_rewards(*arguments)
        is_empty = torch.tensor([not samples for samples in self._samples], device=rewards.device)
        return rewards.masked_fill(self.accelerator.gather(is_empty)[:, None], torch.nan)

    # The loss

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """TRL corrects for the sampler's logprobs, and logs their distance, only while `use_vllm` is set."""
        self.use_vllm = True
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False
        if self.model.training:
            self._steps.gaps.append(self._metrics["train"][_GAP][-1])
        return loss

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        *,
        images: list[_Played],
        sampling_mask: None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """For the stand-in rows, as `[rollouts, logits_to_keep]`. Each `batch_size` rollouts take one forward pass."""
        size = batch_size or len(images)
        passes = [self._forward(model, images[at : at + size], compute_aux_loss) for at in range(0, len(images), size)]
        logprobs, entropies, aux_losses = zip(*passes, strict=True)
        counts = [sum(len(branch.candidates) for branch, _ in played.branches) for played in images]

        def as_rows(flat: tuple[torch.Tensor, ...]) -> torch.Tensor:
            rows = torch.cat(flat).split(counts)
            # The padding is negative, and cuts, where TRL has masked a long rollout and narrowed the batch.
            return torch.stack([torch.nn.functional.pad(row, (0, logits_to_keep - len(row))) for row in rows])

        return (
            as_rows(logprobs),
            as_rows(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _forward(self, model: Any, rollouts: list[_Played], with_router_logits: bool) -> tuple[Any, Any, Any]:
        """The logprob and entropy of each trained token, flat, and an MoE's balancing loss."""
        pairs = [pair for played in rollouts for pair in played.branches]
        arrays = _batch([branch for branch, _ in pairs], self._tokenizer.pad_token_id, self.pad_to_multiple_of or 1)
        inputs = {name: torch.from_numpy(array).to(self.accelerator.device) for name, array in arrays.items()}
        inputs |= self._get_image_inputs([images for _, images in pairs], inputs["input_ids"])
        if with_router_logits:
            inputs["output_router_logits"] = True
        with self.accelerator.autocast():
            outputs = model(**inputs, fused_lm_head=True)
        trained = inputs["labels"][:, 1:] >= 0  # the outputs are for the second token onwards
        logprobs = outputs.log_probs[trained]
        if "score_ids" in inputs:
            # The sampler's logprobs are shares of the candidates' total, where there were candidates.
            is_candidate = inputs["score_ids"][:, 1:][trained] >= 0
            scores = outputs.score_log_probs[trained].masked_fill(~is_candidate, torch.finfo(torch.float32).min)
            logprobs = logprobs - torch.where(is_candidate.any(-1), scores.logsumexp(-1), 0.0)
        return logprobs, None if outputs.entropy is None else outputs.entropy[trained], outputs.aux_loss


def _batch(branches: list[Branch], pad_id: int, multiple: int) -> dict[str, np.ndarray[Any, Any]]:
    """Padded on the right. With no branch it is one row without labels, since every process must run the model."""
    length = max((len(branch.sample.token_ids) for branch in branches), default=2)
    shape = (len(branches) or 1, length + -length % multiple)
    ids, labels, attended = np.full(shape, pad_id), np.full(shape, -100), np.full(shape, int(not branches))
    batch = {"input_ids": ids, "labels": labels, "attention_mask": attended}
    if width := max((len(each) for branch in branches for each in branch.candidates if each is not None), default=0):
        batch["score_ids"] = np.full((*shape, width), -1)
    for row, branch in enumerate(branches):
        tokens, positions = branch.sample.token_ids, branch.positions
        ids[row, : len(tokens)], attended[row, : len(tokens)], labels[row, positions] = tokens, 1, tokens[positions]
        for position, candidates in zip(positions, branch.candidates, strict=True):
            if candidates is not None:
                batch["score_ids"][row, position, : len(candidates)] = candidates
    return batch


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name in ("tools", "rollout_func", "environment_factory"):
        if arguments.get(name):
            raise ValueError(f"EpisodeTrainer takes no {name}: the episode plays the whole rollout.")
    if (config := arguments.get("args")) is None:
        return
    if config.use_vllm:
        raise ValueError("Leave use_vllm off. The service samples, and EpisodeTrainer sends it the weights.")
    is_by_sequence = config.vllm_importance_sampling_mode.startswith("sequence")
    if config.loss_type == "vespo" and config.vllm_importance_sampling_correction and is_by_sequence:
        raise ValueError("The vespo loss needs vllm_importance_sampling_mode token_truncate or token_mask.")


def _match_vllm_layout(folder: Path, config: Any) -> None:
    """transformers saves Qwen3-VL's fused experts as (experts, out, in). Its checkpoints, and vLLM, have (in, out)."""
    if config.model_type != "qwen3_vl_moe":
        return
    hidden, inner = config.text_config.hidden_size, config.text_config.moe_intermediate_size
    unturned = {"experts.gate_up_proj": (2 * inner, hidden), "experts.down_proj": (hidden, inner)}
    for path in folder.glob("*.safetensors"):
        weights = load_file(path)
        for name, tensor in weights.items():
            if any(name.endswith(end) and tensor.shape[1:] == shape for end, shape in unturned.items()):
                weights[name] = tensor.mT.contiguous()
        save_file(weights, path.with_suffix(".turned"), metadata={"format": "pt"})
        path.with_suffix(".turned").replace(path)
