"""The speech that a turn asks of the engine's talker. What the talker cannot speak exactly is refused."""

from msgspec import structs, to_builtins

from turnbridge.engine.protocol import LEAST_TEMPERATURE, NO_SEED, Talker
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.turn.plan import TurnRequest, mix_seed
from turnbridge.wire.rollouts import RolloutOptions
from turnbridge.wire.speech import SpeechOptions, SpeechSampling


def plan_speech(
    request: TurnRequest, options: RolloutOptions, seed_salt: bytes, talker: Talker | None
) -> SpeechOptions:
    """What the talker will really use. A turn's options override its rollout's, key by key."""
    own = options.speech or SpeechOptions()
    asked = request.speech if isinstance(request.speech, SpeechOptions) else SpeechOptions()
    sampling = own.sampling or SpeechSampling()
    if sampling.seed is not None and sampling.seed != NO_SEED:
        sampling = structs.replace(sampling, seed=mix_seed(sampling.seed, seed_salt))
    sampling = structs.replace(sampling, **to_builtins(asked.sampling or SpeechSampling()))
    speech = resolve_speech(SpeechOptions(asked.voice or own.voice, sampling), talker)
    if request.continues:
        raise UnsupportedContent("A reply that continues a message cannot be spoken.", "continue_final_message")
    if request.sampling.stops or (request.sampling.stop is None and options.sampling and options.sampling.stops):
        raise UnsupportedContent(
            "A reply with stop strings cannot be spoken, since the talker would speak past them. Use stop_token_ids.",
            "sampling.stop",
        )
    return speech


def resolve_speech(speech: SpeechOptions, talker: Talker | None) -> SpeechOptions:
    """With the voice, the temperature and `max_tokens` filled in."""
    if talker is None:
        raise UnsupportedContent(
            "The engine cannot speak. That takes vllm-omni with the turnbridge-speech plug-in.", "speech"
        )
    voice, sampling = speech.voice or talker.voices[0], speech.sampling or SpeechSampling()
    if voice.lower() not in talker.voices:
        raise InvalidRequest(f"There is no voice {voice!r}. The voices are {', '.join(talker.voices)}.", "speech.voice")
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    max_tokens = sampling.max_tokens or talker.max_tokens
    if (sampling.min_tokens or 0) > max_tokens:
        raise InvalidRequest(f"min_tokens is above max_tokens ({max_tokens}).", "speech.sampling.min_tokens")
    sampling = structs.replace(
        sampling,
        temperature=temperature and max(temperature, LEAST_TEMPERATURE),
        max_tokens=max_tokens,
        seed=None if sampling.seed == NO_SEED else sampling.seed,
    )
    return SpeechOptions(voice.lower(), sampling)
