"""An agent loop for verl that plays the user's episode function. docs/verl.md has the YAML that chooses it."""

import asyncio
import atexit
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
from hydra.utils import get_object
from omegaconf import OmegaConf
from PIL import Image
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.rollout_trace import rollout_trace_op
from verl.utils.tokenizer import build_multimodal_processor_inputs

from turnbridge.client import AsyncRollout, Sample, image_part
from turnbridge.errors import ContextLengthExceeded
from turnbridge.trainers.episode import Episode, Row, play
from turnbridge.trainers.verl_engine import Backend, EmbeddedService, Json, Playing

PROMPT_CHECK = {"prompt_checked_against": "verl's processor, not the engine's echo"}
"""Goes in each sample's `metadata`, and in the `extra_fields` that verl gets."""

_services: dict[tuple[object, str], Future[EmbeddedService]] = {}
"""verl makes a new loop for each episode, so the worker's service is kept here: by server manager and settings."""


class TurnbridgeAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """The keywords come from verl's agent loop YAML.

    `episode` is the import path of the episode function. `options` are those of each rollout, and `service` the
    service's settings. With `reward_at_limit`, an episode that fails because verl's lengths leave no room for its next
    turn trains with that reward.
    """

    def __init__(
        self,
        *args: Any,
        episode: str,
        options: Mapping[str, Any] | None = None,
        service: Mapping[str, Any] | None = None,
        reward_at_limit: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.rollout_config.name != "vllm":
            raise ValueError(f"turnbridge samples from vLLM only, and rollout.name is {self.rollout_config.name}.")
        self._episode: Episode = get_object(episode)
        self._options, self._settings = _plain(options), _plain(service)
        self._reward_at_limit = reward_at_limit

    @rollout_trace_op  # type: ignore[untyped-decorator]
    async def run(self, sampling_params: Json, **row: Any) -> Any:
        """One `AgentLoopOutput`, or a list: of several for a rollout that forked, and of none for one that failed."""
        service, priority = await self._service(), int(row.get("priority", 0))
        messages = await self._messages(row["raw_prompt"])
        # Under `full_determinism`, verl's own loops name a request by its priority.
        is_deterministic = self.rollout_config.get("full_determinism", False)
        playing = Playing(f"det-{priority}" if is_deterministic else os.urandom(16).hex(), priority)

        began = time.perf_counter()
        samples = await play(
            service.client,
            partial(self._play, service, playing),
            row | {"prompt": messages, "raw_prompt": messages},
            self._rollout_options(sampling_params, row),
            keep="data_dir" in self._settings,
        )
        outside = max(time.perf_counter() - began - playing.seconds, 0)
        metrics = {"generate_sequences": playing.seconds, "tool_calls": outside}

        samples = _for_training(samples)
        if len(samples) != 1 and "session_id" not in row:  # only the v1 worker gives that
            raise ValueError(
                f"The episode has {len(samples)} samples, and verl's legacy trainer takes exactly one for each "
                "rollout. Set trainer.use_v1=True."
            )
        temperature = sampling_params.get("temperature", 1.0)
        outputs = [await asyncio.to_thread(self._output, sample, temperature, metrics) for sample in samples]
        return outputs[0] if len(outputs) == 1 else outputs

    async def _play(
        self, service: EmbeddedService, playing: Playing, rollout: AsyncRollout, row: Row
    ) -> SupportsFloat | None:
        with service.playing(rollout.id, playing):
            try:
                return await self._episode(rollout, row)
            except Exception as error:
                # A harness raises its own SDK's error, whose text has the service's code.
                is_full = isinstance(error, ContextLengthExceeded) or ContextLengthExceeded.code in str(error)
                if not (is_full and playing.first_prompts):
                    raise
                if self._reward_at_limit is None:
                    error.add_note("To train on an episode that runs out of room, set reward_at_limit in the YAML.")
                    raise
                return self._reward_at_limit

    # From verl

    def _rollout_options(self, sampling_params: Json, row: Row) -> Json:
        """verl's sampling wins over the YAML's, since verl trains with its own temperature and validates greedily."""
        own = self._options
        sampling = {key: value for key, value in sampling_params.items() if key != "logprobs"}
        if self.rollout_config.get("ignore_eos"):
            sampling["ignore_eos"] = True
        return own | {
            "sampling": own.get("sampling", {}) | sampling,
            "template_kwargs": _plain(self.apply_chat_template_kwargs) | own.get("template_kwargs", {}),
            "metadata": own.get("metadata", {}) | PROMPT_CHECK | {"step": int(row.get("global_steps", -1))},
            "group": str(row["uid"]) if "uid" in row else None,
        }

    async def _messages(self, raw_prompt: Any) -> list[Json]:
        """The row's prompt in OpenAI's chat form. verl's dataset class loads and resizes its images, as always."""
        messages = list(raw_prompt)
        media = await self.process_multi_modal_info(messages)
        if media.get("videos") or media.get("audios"):
            raise ValueError("Under verl, turnbridge takes text and images only.")
        loaded = media.get("images", ())
        contents = [message["content"] for message in messages if not isinstance(message.get("content"), str | None)]
        if (num_parts := sum(part["type"] == "image" for content in contents for part in content)) != len(loaded):
            raise ValueError(f"The prompt has {num_parts} images, and verl's dataset class loaded {len(loaded)}.")
        images = iter([await asyncio.to_thread(image_part, image) for image in loaded])

        def converted(content: Any) -> Any:
            if isinstance(content, str | None):
                return content
            return [next(images) if part["type"] == "image" else part for part in content]

        return [{**message, "content": converted(message.get("content"))} for message in messages]

    # To verl

    def _output(self, sample: Sample, temperature: float, metrics: Json) -> Any:
        is_tempered = temperature > 0 and sample.logprobs_mode == "processed_logprobs"
        if is_tempered and not np.allclose(sample.temperatures[sample.mask], max(temperature, 0.01)):
            raise ValueError(f"A turn set its own temperature, and verl trains every token at {temperature}.")
        fields = sample.to_verl()
        # A fork can start with a longer prompt than verl allows. The excess goes first in the response, masked out.
        if moved := fields["prompt_ids"][self.rollout_config.prompt_length :]:
            fields["prompt_ids"] = fields["prompt_ids"][: -len(moved)]
            fields["response_ids"] = moved + fields["response_ids"]
            fields["response_mask"] = [0] * len(moved) + fields["response_mask"]
            fields["response_logprobs"] = [0.0] * len(moved) + fields["response_logprobs"]
        fields["extra_fields"] |= PROMPT_CHECK | {
            "rollout": sample.rollout,
            "reward_extra_info": sample.metadata.get("reward_extra_info", {}),
            "turn_scores": [],  # verl's own loops give these two, and a batch may mix loops
            "tool_rewards": [],
        }
        return AgentLoopOutput(**fields | {"metrics": metrics, "mm_processor_kwargs": _plain(self.mm_processor_kwargs)})

    # The worker's service

    async def _service(self) -> EmbeddedService:
        key = self.server_manager, repr(self._settings)
        if key not in _services:
            starter = ThreadPoolExecutor(1)
            _services[key] = starter.submit(self._start_service)
            starter.shutdown(wait=False)
        return await asyncio.shield(asyncio.wrap_future(_services[key]))

    def _start_service(self) -> EmbeddedService:
        rollout, model, kwargs = self.rollout_config, self.config.actor_rollout_ref.model, self.mm_processor_kwargs
        longest = rollout.prompt_length + rollout.response_length
        backend = Backend(
            model=model.path,
            generate=partial(self.server_manager.generate, mm_processor_kwargs=_plain(kwargs)),
            expand=self._expand,
            eos_token_id=self.tokenizer.eos_token_id,
            prompt_length=rollout.prompt_length,
            response_length=rollout.response_length,
            context_length=min(rollout.max_model_len or longest, longest),
        )
        scratch = Path(tempfile.mkdtemp(prefix="turnbridge-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        settings = {"model": self.tokenizer.name_or_path, "logprobs_mode": rollout.logprobs_mode or "raw_logprobs"}
        settings["trust_remote_code"] = bool(model.get("trust_remote_code"))
        if model.get("custom_chat_template"):
            settings["chat_template"] = scratch / "chat_template.jinja"
            settings["chat_template"].write_text(model.custom_chat_template, encoding="utf-8")
        # A data folder belongs to one process, and verl runs several workers.
        folder = Path(self._settings.get("data_dir", scratch)) / f"{socket.gethostname()}-{os.getpid()}"
        service = EmbeddedService(backend, settings | self._settings | {"data_dir": folder})
        atexit.register(service.close)
        return service

    def _expand(self, placeholder: str, image: Image.Image) -> list[int]:
        if self.processor is None:
            raise ValueError("verl has loaded no processor for this model, so it cannot train on an image.")
        kwargs = _plain(self.mm_processor_kwargs) | {"add_special_tokens": False}
        inputs = build_multimodal_processor_inputs(
            self.processor, text=[placeholder], images=[image], mm_processor_kwargs=kwargs
        )
        token_ids: list[int] = inputs["input_ids"][0].tolist()
        return token_ids


def _plain(config: Mapping[str, Any] | None) -> Json:
    """Hydra hands over OmegaConf's containers, which cannot be sent as JSON."""
    return dict(OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config or {})


def _for_training(samples: list[Sample]) -> list[Sample]:
    """verl scores a rollout's last sample, and reads the advantage of all of them at its first trained token.

    So the last must have a trained token, and should not be a reply that the harness threw away.
    """
    trained = [sample for sample in samples if sample.mask.any()] or samples[-1:]
    return sorted(trained, key=lambda sample: not sample.abandoned)
