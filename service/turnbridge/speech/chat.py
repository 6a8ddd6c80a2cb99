"""Speech in OpenAI's Chat Completions: `modalities` and `audio` in a request, and `audio` in a reply or a history."""

import io
import wave
from collections.abc import Sequence
from typing import Any

import pybase64
from msgspec import Struct, structs

from turnbridge.chat import Message
from turnbridge.dialects.fields import unsupported
from turnbridge.errors import InvalidRequest
from turnbridge.intake import Intake
from turnbridge.store import Rollout
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.rollouts import RolloutOptions
from turnbridge.wire.speech import Speech, SpeechOptions, Voice

_NEVER = 2**31 - 1
"""For `expires_at`. An audio id lasts as long as its rollout."""


class _CustomVoice(Struct, frozen=True):
    id: Voice


class AudioOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    voice: Voice | _CustomVoice | None = None
    format: str = "wav"


def asked_speech(
    modalities: Sequence[str], audio: AudioOptions | None, options: RolloutOptions
) -> SpeechOptions | None:
    """A rollout's voice wins, unless it sets `harness_sampling`. So a harness can keep asking for OpenAI's voices."""
    audio = audio or AudioOptions()
    if not {"text", "audio"}.issuperset(modalities):
        raise unsupported("modalities", "a reply can hold only text and audio")
    if "audio" not in modalities:
        if audio != AudioOptions():
            raise unsupported("audio", "it needs modalities to hold audio")
        return None
    if audio.format not in ("wav", "pcm16"):
        raise unsupported("audio.format", "it can be wav or pcm16")
    if options.speech and options.speech.voice and not options.harness_sampling:
        return SpeechOptions()
    return SpeechOptions(audio.voice.id if isinstance(audio.voice, _CustomVoice) else audio.voice)


def reply_audio(speech: Speech, transcript: str | None, options: AudioOptions | None) -> dict[str, Any]:
    assert speech.url
    data = speech.url.partition(",")[2]
    if options and options.format == "pcm16":
        with wave.open(io.BytesIO(speech.wav)) as file:
            data = pybase64.b64encode_as_string(file.readframes(file.getnframes()))
    audio_id = speech.turn.replace("turn_", "audio_")
    return {"id": audio_id, "data": data, "expires_at": _NEVER, "transcript": transcript or ""}


def resent_message(sent: ChatMessage, origin: str, intake: Intake, rollout: Rollout) -> Message:
    """A reply that comes back with `audio`. The model never hears its speech, so only the text and the id count.

    OpenAI's own way is to send the id alone, and then the text is the stored turn's.
    """
    assert sent.audio
    audio_id, transcript = sent.audio.get("id"), sent.audio.get("transcript")
    if sent.role != "assistant" or not isinstance(audio_id, str):
        raise InvalidRequest("Only an assistant message can have audio, which needs an id.", f"{origin}.audio")
    node = rollout.tree.nodes.get(audio_id.replace("audio_", "turn_"))
    content = sent.content
    if not content and isinstance(transcript, str):
        content = transcript
    elif not content and node:
        content = rollout.read_records([node])[0].reply.text
    elif not content:
        raise InvalidRequest(f"This rollout has no audio {audio_id[:100]!r}. Send its text.", f"{origin}.audio.id")
    message = intake.message(structs.replace(sent, content=content or None, audio=None), origin)
    return structs.replace(message, turn_id=node and node.id)
