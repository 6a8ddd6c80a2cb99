"""Turns and samples as the client reads them: the wire types, with arrays, decoded images and trainer formats."""

import hashlib
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType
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
MediaProcessor = Callable[[dict[str, list[Any]]], Mapping[str, Any]]
"""Turns the decoded `images` and `videos` into the model's inputs, such as `pixel_values`."""

_FIRST_WEIGHTS = "default"
"""The version of an engine that has had no update."""
_NO_SPEECH = "This format has no field for the talker's tokens. They are in the sample's `speech`."


class FormatWarning(UserWarning):
    """A trainer's format leaves out something that the sample has, or that the trainer needs."""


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

    def to_prime_rl(self, env_name: str = "", *, advantage: float | Sequence[float] | None = None) -> "PrimeRlFields":
        """The fields of prime-rl's `TrainingSample`. `advantage` is one number, or one for each token."""
        self._require_only("prime-rl", "image")
        if any(span.version != _FIRST_WEIGHTS for span in self.weight_versions):
            _warn("prime-rl's TrainingSample has no field for weight versions. Drop stale samples before this call.")
        if self.speech:
            _warn(_NO_SPEECH)
        types, rows, kept = self.mm_token_type_ids, self.routed_experts, self.sampling_mask
        fields = {
            "token_ids": self.token_ids.tolist(),
            "mask": self.mask.tolist(),
            "logprobs": self.logprobs.tolist(),
            "temperatures": self.temperatures.tolist(),
            "env_name": env_name,
            "advantages": None if advantage is None else np.where(self.mask, advantage, 0.0).tolist(),
            "mm_refs": {"images": self._image_refs()} if self.media else None,
            "mm_token_type_ids": None if types is None else types.tolist(),
            "routed_experts": rows and _with_last_row(rows),
            "sampling_mask": kept and {"ids": kept.ids.tobytes(), "counts": self._kept_counts(kept).tobytes()},
        }
        return PrimeRlFields(fields, trace_id=self.rollout)

    def to_verl(self, *, audio: Decoder | None = None, video: Decoder | None = None) -> Json:
        """The fields of verl's `AgentLoopOutput`."""
        if self.speech:
            _warn(_NO_SPEECH)
        split, versions = self.prompt_length, [span.version for span in self.weight_versions]
        # verl's v1 trainer copies `reward_extra_info` from a rollout's last sample to its others, so it must be there.
        extra: Json = {"reward_extra_info": {}, "weight_versions": versions}
        if steps := _step_numbers(versions):
            extra |= {"min_global_steps": min(steps), "max_global_steps": max(steps)}
        else:
            _warn("This sample's weight versions are not step numbers, without which verl's v1 trainer fails.")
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
            "extra_fields": extra,
        }

    def to_slime(self, *, video: Decoder | None = None, process: MediaProcessor | None = None) -> Json:
        """The fields of slime's `Sample`, for its `from_dict`."""
        self._require_only("slime", "image", "video")
        if self.speech:
            _warn(_NO_SPEECH)
        split, media = self.prompt_length, self._decoded("to_slime", video=video)
        fields = {
            # slime averages the loss over the samples that share this number. 48 bits are exact in JSON too.
            "rollout_id": int.from_bytes(hashlib.sha256(self.rollout.encode()).digest()[:6]),
            "tokens": self.token_ids.tolist(),
            "response_length": len(self.token_ids) - split,
            "loss_mask": self._response_mask(),
            "rollout_log_probs": self.logprobs[split:].tolist(),
            "rollout_routed_experts": self.routed_experts and self.routed_experts.array.astype(np.int32),
            "multimodal_inputs": media or None,
            "weight_versions": [span.version for span in self.weight_versions],
            "reward": self.reward,
            "status": "truncated" if self.finish_reason == "length" else "completed",
            "metadata": dict(self.metadata),
        }
        if media and process:
            fields["multimodal_train_inputs"] = dict(process(media))
        elif media:
            _warn("slime trains without the media unless multimodal_train_inputs is set: give to_slime(process=...).")
        if kept := self.sampling_mask:
            fields["rollout_top_p_token_ids"] = kept.ids.tolist()
            fields["rollout_top_p_token_offsets"] = [0, *self._kept_counts(kept)[split:].cumsum().tolist()]
        return fields

    def to_trl(self) -> Json:
        """One row of what a `rollout_func` of TRL's `GRPOTrainer` returns. `EpisodeTrainer` needs none of this."""
        self._require_only("TRL", "image")
        unread = {
            "images": self.media,
            "speech": self.speech,
            "routing": self.routed_experts,
            "sampling mask": self.sampling_mask,
            "weight versions": any(span.version != _FIRST_WEIGHTS for span in self.weight_versions),
        }
        if names := [name for name, value in unread.items() if value]:
            _warn(f"GRPOTrainer trains on a rollout_func's row without its {', '.join(names)}. See docs/trl.md.")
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
            sample.speech[:] = [structs.replace(item, url=item.url or self.media[item.hash]) for item in sample.speech]
            if sample.messages:
                sample.messages[:] = _with_attributes(sample.messages)
        without_files = {sample.rollout for sample in samples for item in sample.media if not item.url}
        without_files |= {sample.rollout for sample in samples for item in sample.speech if not item.url}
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


class PrimeRlFields(dict[str, Any]):
    """Holds only the fields that have a value, since prime-rl's revisions differ in which they take.

    The others can still be read by name: an empty one as None, and `trace_id` as the rollout's id.
    """

    def __init__(self, fields: Json, trace_id: str) -> None:
        super().__init__({key: value for key, value in fields.items() if value is not None})
        self._left_out = dict.fromkeys(fields.keys() - self.keys()) | {"trace_id": trace_id}

    def __missing__(self, key: str) -> Any:
        return self._left_out[key]

    def build(self, types: ModuleType) -> Any:
        """The `TrainingSample` itself. `types` is the module of prime-rl that defines it."""
        fields, known = dict(self), types.TrainingSample.__struct_fields__
        if lacking := [key for key in fields if key not in known]:
            raise ValueError(f"This sample needs {' and '.join(lacking)}, which this revision of prime-rl lacks.")
        if "advantages" not in fields:
            raise ValueError("prime-rl trains on no sample without advantages: give to_prime_rl(advantage=...).")
        if "mm_refs" in fields:
            fields["mm_refs"] = types.MMRefs([types.MMImageRef(**ref) for ref in fields["mm_refs"]["images"]])
        for key, name in (("routed_experts", "RoutedExperts"), ("sampling_mask", "SamplingMask")):
            if key in fields:
                fields[key] = getattr(types, name)(**fields[key])
        if "trace_id" in known:
            fields["trace_id"] = self["trace_id"]
        return types.TrainingSample(**fields)


def _warn(message: str) -> None:
    warnings.warn(message, FormatWarning, stacklevel=3)


def _step_numbers(versions: list[str]) -> list[int]:
    """Empty unless every version names steps: `7`, or `7-9` for a reply that verl resumed across updates."""
    names = ["0" if version == _FIRST_WEIGHTS else version for version in versions]
    are_steps = all(re.fullmatch(r"\d+(-\d+)?", name) for name in names)
    return [int(step) for name in names for step in name.split("-")] if are_steps else []


def _read_url(url: str | None) -> bytes:
    assert url is not None
    header, _, payload = url.partition(",")
    is_frames = header.startswith("data:video/jpeg")  # images in base64 with commas between, which are no one file
    return payload.encode() if is_frames else pybase64.b64decode(payload, validate=True)


def _plain_url(url: str) -> str:
    """prime-rl decodes with a bare `convert("RGB")`, so a rotated or transparent file is replaced by its pixels."""
    image = Image.open(io.BytesIO(_read_url(url)))
    return url if is_plain(image) else data_url(to_png(image), "image/png")


def _with_last_row(rows: RoutedExperts) -> Json:
    """No forward pass follows the last token. A copy of the row before is a routing that the trainer can replay."""
    data = b"".join((rows.data, rows.array[-1].data))
    return {"data": data, "shape": [rows.shape[0] + 1, *rows.shape[1:]], "dtype": rows.dtype}
