"""A `loop_cls` for TRL's `AsyncGRPOTrainer`, whose rollouts the user's episode function plays through the service.

That trainer moves the weights into vLLM itself. The loop only tells the service which version they are.
"""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from turnbridge.client import AsyncClient, BridgeError, Sample
from turnbridge.trainers.episode import Episode, Row, play
from turnbridge.trainers.trl_rollouts import NO_PROMPT, Branch, Options, branches_of, completion_of, rollout_options
from turnbridge.wire.tokens import RULED_OUT

_POLL_SECONDS = 0.02


class EpisodeLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """Subclass it at the top level of a module, and set `episode`. docs/trl.md describes it."""

    episode: ClassVar[Episode]
    url: ClassVar[str | None] = None
    """The service. The config's `vllm_server_base_url` stays the address of vLLM."""
    options: ClassVar[Options] = {}
    keep_rollouts: ClassVar[bool] = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if not hasattr(self, "episode"):
            raise ValueError("Subclass EpisodeLoop, and set `episode` to your episode function.")
        if self.tools or self.environment_factories:
            raise ValueError("EpisodeLoop takes no tools or environment_factory: the episode plays the whole rollout.")
        self.client = AsyncClient(self.url)
        self._run_name = f"trl-{secrets.token_hex(4)}"
        self._rows: dict[int, list[Row]] = {}
        """By group: its row, once for each rollout that has not begun."""
        self._candidate_kinds: set[bool] = set()
        self._named_version: int | None = None
        self._naming = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    async def setup(self) -> None:
        self._watcher = asyncio.create_task(self._watch_version())

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await self.client.close()

    async def _watch_version(self) -> None:
        """The trainer counts its version up while vLLM is paused, so rollouts under way get the new name in time."""
        while True:
            with suppress(BridgeError):  # the next rollout tries too, and raises
                await self._name_version()
            await asyncio.sleep(_POLL_SECONDS)

    async def _name_version(self) -> None:
        async with self._naming:
            if (version := self.model_version) != self._named_version:
                await self.client.set_policy(version, adapter=self.lora_name and f"{self.lora_name}-v{version}")
                self._named_version = version

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        """TRL gives `generate_one` only a row's prompt and its group, so the whole row is kept here."""
        for group_id, index, row in super()._repeat_iterator():
            if row is not None:
                self._rows.setdefault(group_id, []).append(row)
            yield group_id, index, None if row is None else {"prompt": list(NO_PROMPT)} | row

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Rollout:
        row = self._rows[group_id].pop()
        if not self._rows[group_id]:
            del self._rows[group_id]
        await self._name_version()
        options = rollout_options(self.config, type(self).options, row)
        options |= {"group": f"{self._run_name}-{group_id}", "group_size": self.config.num_generations}
        if self.num_sampler_logprobs:  # for `score_centering`
            options["top_logprobs"] = self.num_sampler_logprobs
        samples = await play(
            self.client, type(self).episode, row, options, keep=self.keep_rollouts, messages=True, routed_experts=False
        )
        if not samples:
            return Rollout([], [], [])
        if samples[0].reward is None and not self.reward_funcs:
            raise ValueError("An episode gave no reward. Return one, or give the trainer reward_funcs.")
        branches = branches_of(samples, self.config.temperature, modalities=set())  # this trainer takes only text
        self._candidate_kinds |= {each is None for branch in branches for each in branch.candidates}
        if len(self._candidate_kinds) > 1:  # TRL would take the other tokens to have had no candidates at all
            raise ValueError("With AsyncGRPOTrainer, give allowed_token_ids to every turn or to none.")
        return Rollout(
            completion=completion_of(samples),
            completion_ids=[id for each in branches for id in each.sample.token_ids[each.positions].tolist()],
            turns=list(map(_record, branches)),
            reward=samples[0].reward,
            rollout_id=samples[0].rollout,
        )


def _record(branch: Branch) -> TurnRecord:
    """A whole branch as one of TRL's turns. TRL makes a training row of each, and gives all the same advantage."""
    sample, start = branch.sample, int(branch.positions[0])
    candidates: list[list[int]] = [[] for _ in sample.token_ids[start:]]
    for position, ids in zip(branch.positions, branch.candidates, strict=True):
        candidates[position - start] = [] if ids is None else ids.tolist()
    return TurnRecord(
        prompt_ids=sample.token_ids[:start].tolist(),
        output_ids=sample.token_ids[start:].tolist(),
        output_log_probs=sample.logprobs[start:].tolist(),
        output_mask=sample.mask[start:].astype(int).tolist(),
        output_sampling_mask=candidates,
        **_best_tokens(sample, start),
    )


def _best_tokens(sample: Sample, start: int) -> dict[str, Any]:
    """A sample has a row for each sampled token. TRL takes one for every token, padded with -1 and -inf."""
    if (top := sample.top_logprobs) is None:
        return {}
    shape, is_real = (len(sample.token_ids), top.ids.shape[1]), (top.ids >= 0) & (top.logprobs > RULED_OUT)
    ids, logprobs = np.full(shape, -1, np.int64), np.full(shape, -np.inf, np.float32)
    ids[sample.sampled] = np.where(is_real, top.ids, -1)
    logprobs[sample.sampled] = np.where(is_real, top.logprobs, -np.inf)
    return {"output_sampler_ids": ids[start:], "output_sampler_logprobs": logprobs[start:]}
