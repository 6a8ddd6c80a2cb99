"""Turns and samples as the client reads them: the wire types, with arrays, decoded images and trainer formats."""

import io
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pybase64
from msgspec import Struct, structs
from PIL import Image

from turnbridge.chat import Modality
from turnbridge.client.images import as_sampled, is_plain, to_png
from turnbridge.client.parts import Json, data_url
from turnbridge.wire import tokens
from turnbridge.wire.arrays import Ints
from turnbridge.wire.messages import ChatMessage, Function, MediaUrl, Part, ToolCall

Decoder = Callable[[bytes], Any]
"""Turns an audio or video file into the form that a trainer's processor takes."""


class RoutedExperts(tokens.RoutedExperts, frozen=True, kw_only=True):
    data: bytearray  # type: ignore[assignment]  # PyTorch warns about an array that it cannot write to

    @property
    def array(self) -> np.ndarray[tuple[int, ...], np.dtype[np.integer]]:
        """`[rows, layers, top_k]`, as a view of `data`."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Turn(tokens.Turn, frozen=True, kw_only=True):
    routed_experts: RoutedExperts | None


_MESSAGE_KEYS = {key for kind in (ChatMessage, Part, MediaUrl, ToolCall, Function) for key in kind.__struct_fields__}


class MessageDict(dict[str, Any]):
    """A message, or a piece of one. It is plain JSON, and its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MESSAGE_KEYS:
            raise AttributeError(name)
        return self.get(name)


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return MessageDict({key: _with_attributes(item) for key, item in value.items()})
    return list(map(_with_attributes, value)) if isinstance(value, list) else value


class Sample(tokens.Sample, frozen=True, kw_only=True):
    routed_experts: RoutedExperts | None
    messages: list[Any] | None
    """Dicts in OpenAI's chat form."""

    @property
    def prompt_length(self) -> int:
        """The tokens before the first sampled one. Trainers call all the rest the response."""
        return int(self.sampled.argmax())

    def files(self, modality: Modality) -> list[bytes]:
        """The files as they were sent, in prompt order."""
        return [_read_url(item.url) for item in self.media if item.modality == modality]

    def images(self) -> list[Image.Image]:
        """The images in prompt order, with the pixels that vLLM gave its processor."""
        return [as_sampled(Image.open(io.BytesIO(file))) for file in self.files("image")]

    def to_prime_rl(self, env_name: str = "") -> Json:
        """The fields of prime-rl's `TrainingSample`."""
        self._require_only("prime-rl", "image")
        types, rows, kept = self.mm_token_type_ids, self.routed_experts, self.sampling_mask
        return {
            "token_ids": self.token_ids.tolist(),
            "mask": self.mask.tolist(),
            "logprobs": self.logprobs.tolist(),
            "temperatures": self.temperatures.tolist(),
            "env_name": env_name,
            "mm_refs": {"images": self._image_refs()} if self.media else None,
            "mm_token_type_ids": None if types is None else types.tolist(),
            "routed_experts": rows and _with_last_row(rows),
            "sampling_mask": kept and {"ids": kept.ids.tobytes(), "counts": self._kept_counts(kept).tobytes()},
            "trace_id": self.rollout,
        }

    def to_verl(self, *, audio: Decoder | None = None, video: Decoder | None = None) -> Json:
        """The fields of verl's `AgentLoopOutput`."""
        split, versions = self.prompt_length, [span.version for span in self.weight_versions]
        steps = [int(version) for version in versions] if all(map(str.isdecimal, versions)) else []
        return {
            "prompt_ids": self.token_ids[:split].tolist(),
            "response_ids": self.token_ids[split:].tolist(),
            "response_mask": self._response_mask(),
            "response_logprobs": self.logprobs[split:].tolist(),
            "routed_experts": self.routed_experts and self.routed_experts.array,
            "multi_modal_data": self._decoded("to_verl", audio=audio, video=video),
            "reward_score": self.reward,
            "num_turns": 2 * len(self.turns),  # verl counts each tail and each reply
            "metrics": {},
            "extra_fields": {"min_global_steps": min(steps), "max_global_steps": max(steps)} if steps else {},
        }

    def to_slime(self, *, video: Decoder | None = None) -> Json:
        """The fields of slime's `Sample`, for its `from_dict`."""
        self._require_only("slime", "image", "video")
        split = self.prompt_length
        fields = {
            "tokens": self.token_ids.tolist(),
            "response_length": len(self.token_ids) - split,
            "loss_mask": self._response_mask(),
            "rollout_log_probs": self.logprobs[split:].tolist(),
            "rollout_routed_experts": self.routed_experts and self.routed_experts.array.astype(np.int32),
            "multimodal_inputs": self._decoded("to_slime", video=video) or None,
            "weight_versions": [span.version for span in self.weight_versions],
            "reward": self.reward,
            "status": "truncated" if self.finish_reason == "length" else "completed",
            "metadata": dict(self.metadata),
        }
        if kept := self.sampling_mask:
            fields["rollout_top_p_token_ids"] = kept.ids.tolist()
            fields["rollout_top_p_token_offsets"] = [0, *self._kept_counts(kept)[split:].cumsum().tolist()]
        return fields

    def to_trl(self) -> Json:
        """One row of what a `rollout_func` of TRL's `GRPOTrainer` returns."""
        self._require_only("TRL", "image")
        split = self.prompt_length
        return {
            "prompt_ids": self.token_ids[:split].tolist(),
            "completion_ids": self.token_ids[split:].tolist(),
            "logprobs": self.logprobs[split:].tolist(),
            "env_mask": self._response_mask(),
            "images": self.images(),
            "reward": self.reward,
        }

    def _response_mask(self) -> list[int]:
        mask: list[int] = self.mask[self.prompt_length :].astype(np.uint8).tolist()
        return mask

    def _kept_counts(self, kept: tokens.SamplingMask) -> Ints:
        """One for every token, 0 where nothing was sampled."""
        counts = np.zeros(len(self.token_ids), np.int32)
        counts[self.sampled] = kept.counts
        return counts

    def _require_only(self, trainer: str, *modalities: Modality) -> None:
        for item in self.media:
            if item.modality not in modalities:
                raise ValueError(f"This sample has {item.modality}, for which {trainer} has no field.")

    def _decoded(self, method: str, **decoders: Decoder | None) -> dict[str, list[Any]]:
        found = {"images": self.images()}
        for item in self.media:
            if item.modality != "image":
                if (decoder := decoders[item.modality]) is None:
                    raise ValueError(f"This sample has {item.modality}: give {method}({item.modality}=...) a decoder.")
                found.setdefault(f"{item.modality}s", []).append(decoder(_read_url(item.url)))
        return {key: items for key, items in found.items() if items}

    def _image_refs(self) -> list[Json]:
        """prime-rl wants the run of image tokens, without the wrapper tokens that some models put around it."""
        assert self.mm_token_type_ids is not None
        refs, url_of = [], cache(_plain_url)
        for item in self.media:
            (run,) = self.mm_token_type_ids[item.offset : item.offset + item.length].nonzero()
            if run[-1] - run[0] >= len(run):
                raise ValueError("prime-rl needs one unbroken run of tokens for each image, and this model tiles them.")
            refs.append({"url": url_of(item.url), "offset": item.offset + int(run[0]), "length": len(run)})
        return refs


class IncompleteExport(UserWarning):
    """An export left something out, because it was damaged or was deleted meanwhile."""


class Export(Struct, frozen=True):
    samples: list[Sample | None]
    media: dict[str, str | None] = {}
    damaged_turns: list[str] = []
    damaged_rollouts: list[str] = []
    deleted_rollouts: list[str] = []

    def whole_samples(self) -> list[Sample]:
        """Without any of a rollout that was lost in part. They share one string for each file."""
        samples = [sample for sample in self.samples if sample]
        for sample in samples:
            sample.media[:] = [structs.replace(item, url=item.url or self.media[item.hash]) for item in sample.media]
            if sample.messages:
                sample.messages[:] = _with_attributes(sample.messages)
        without_files = {sample.rollout for sample in samples if not all(item.url for item in sample.media)}
        losses = {
            "damaged turns": self.damaged_turns,
            "damaged rollouts": self.damaged_rollouts,
            "rollouts that were deleted meanwhile": sorted({*self.deleted_rollouts, *without_files}),
        }
        for what, ids in losses.items():
            if ids:
                named = ", ".join(ids[:5]) + ", ..." * (len(ids) > 5)
                warnings.warn(f"The export leaves out {what} ({len(ids)}): {named}", IncompleteExport, stacklevel=2)
        lost = {*self.damaged_rollouts, *self.deleted_rollouts, *without_files}
        return [sample for sample in samples if sample.rollout not in lost]


def _read_url(url: str | None) -> bytes:
    assert url is not None
    return pybase64.b64decode(url.partition(",")[2], validate=True)


def _plain_url(url: str) -> str:
    """prime-rl decodes with a bare `convert("RGB")`, so a rotated or transparent file is replaced by its pixels."""
    image = Image.open(io.BytesIO(_read_url(url)))
    return url if is_plain(image) else data_url(to_png(image), "image/png")


def _with_last_row(rows: RoutedExperts) -> Json:
    """No forward pass follows the last token. A copy of the row before is a routing that the trainer can replay."""
    data = b"".join((rows.data, rows.array[-1].data))
    return {"data": data, "shape": [rows.shape[0] + 1, *rows.shape[1:]], "dtype": rows.dtype}
