"""The talker: what it can be asked, which prompts it survives, and its outputs as JSON."""

import base64
import io
import math
import wave
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm_omni.distributed.omni_connectors.adapter import compute_talker_prompt_ids_length
from vllm_omni.metrics.definitions import resolve_audio_sample_rate
from vllm_omni.model_executor.models.qwen3_omni.qwen3_omni import resolve_default_speaker

_HEADER_LENGTH = 3
"""`<|im_start|>assistant\\n`"""


class _Strict(BaseModel):
    """A badly typed value is not refused on its way to the talker, and stalls it for everyone."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class TalkerSampling(_Strict):
    """Whatever the deploy file says, the default is to sample freely. Its seed would make a group's speech alike."""

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None


class SpeechRequest(_Strict):
    voice: str | None = None
    sampling_params: TalkerSampling = TalkerSampling()


class Unspeakable(Exception):
    """turnbridge knows this refusal by how its message starts."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The talker cannot speak {why}.")


class Talker:
    """`engine` is vllm-omni's `AsyncOmni`. Its stages are the thinker, the talker and code2wav."""

    def __init__(self, engine: Any) -> None:
        stage = engine.engine.stage_vllm_configs[1].model_config
        if not stage.async_chunk:
            raise RuntimeError("turnbridge-speech needs async_chunk: true. Without it words are lost and calls hang.")
        if stage.logprobs_mode != "processed_logprobs":
            raise RuntimeError("turnbridge-speech needs the talker's logprobs_mode to be processed_logprobs.")
        if {engine.model_config.dtype, stage.dtype} != {torch.bfloat16}:
            raise RuntimeError("turnbridge-speech needs the thinker and the talker in bfloat16, or the talker crashes.")
        self._config = config = engine.model_config.hf_config
        self._context_length = stage.max_model_len
        _, self._talker_defaults, self._code2wav_defaults = engine.default_sampling_params_list
        speakers = {name.lower(): id for name, id in config.talker_config.speaker_id.items()}
        self._voices = list(dict.fromkeys([resolve_default_speaker(speakers), *speakers]))
        self._sample_rate = resolve_audio_sample_rate(config.code2wav_config)

    def describe(self) -> dict[str, Any]:
        talker, code2wav = self._config.talker_config, self._config.code2wav_config
        return {
            "voices": self._voices,
            "max_tokens": self._talker_defaults.max_tokens,
            "stop_token_id": talker.codec_eos_token_id,
            "num_codebooks": talker.num_code_groups,
            "codebook_size": code2wav.codebook_size,
            "sample_rate": self._sample_rate,
            "samples_per_frame": math.prod([*code2wav.upsample_rates, *code2wav.upsampling_ratios]),
        }

    def voice(self, asked: str | None) -> str:
        """vllm-omni would take its default in place of a name that it does not know."""
        voice = self._voices[0] if asked is None else asked.lower()
        if voice not in self._voices:
            raise Unspeakable(f"in the voice {voice[:100]!r}. The voices are {', '.join(self._voices)}")
        return voice

    def check_thinker(self, prompt: list[int], params: SamplingParams) -> None:
        """An exception inside the talker ends its process, and with it everyone's speech until a restart."""
        config = self._config
        roles = (config.system_token_id, config.user_token_id, config.assistant_token_id)
        starts = [at for at, id in enumerate(prompt) if id == config.im_start_token_id]
        for at in starts:
            if at + 1 == len(prompt) or prompt[at + 1] not in roles:
                raise Unspeakable(f"after <|im_start|> at position {at}, which system, user or assistant must follow")
        # Of the words that stand in the prompt after the header, the talker would read only the first.
        if starts[-1:] != [len(prompt) - _HEADER_LENGTH] or prompt[starts[-1] + 1] != config.assistant_token_id:
            raise Unspeakable("after a prompt that does not end in <|im_start|>assistant and a line break")
        if (length := compute_talker_prompt_ids_length(prompt)) >= self._context_length:
            raise Unspeakable(f"after {length} tokens of user messages, in its context of {self._context_length}")
        if params.n != 1:
            raise Unspeakable("more than one reply for a request")
        if params.stop:  # they are found in the API server, while the thinker runs on
            raise Unspeakable("a reply with stop strings, since it would speak past them")

    def stage_params(self, asked: TalkerSampling) -> list[SamplingParams]:
        """For the talker and code2wav."""
        given = asked.model_dump() | {"max_tokens": asked.max_tokens or self._talker_defaults.max_tokens}
        if asked.min_tokens > given["max_tokens"]:
            raise Unspeakable(f"with min_tokens above max_tokens ({given['max_tokens']})")
        talker, code2wav = SamplingParams(**given, logprobs=0), self._code2wav_defaults.clone()
        talker.output_kind = code2wav.output_kind = RequestOutputKind.FINAL_ONLY
        return [talker, code2wav]

    def reply(self, talker: Any, code2wav: Any) -> dict[str, Any]:
        """From the two stages' last outputs. The last token gets no frame, since no forward pass follows it."""
        (choice,), first = talker.outputs, len(talker.prompt_token_ids)
        ids = list(choice.token_ids)
        return {
            "token_ids": ids,
            "logprobs": [row[id].logprob for id, row in zip(ids, choice.logprobs, strict=True)],
            "finish_reason": choice.finish_reason,
            "codes": talker.multimodal_output["codes"]["audio"][first:].tolist(),  # the prompt's rows are zeros
            "wav": base64.b64encode(self._wav(code2wav.multimodal_output.get("audio", []))).decode(),
        }

    def _wav(self, audio: torch.Tensor | list[torch.Tensor]) -> bytes:
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, self._sample_rate, 0, "NONE", ""))
            for chunk in audio if isinstance(audio, list) else [audio]:
                writer.writeframes((chunk.float().clamp(-1, 1) * 32767).round().short().numpy().tobytes())
        return file.getvalue()
