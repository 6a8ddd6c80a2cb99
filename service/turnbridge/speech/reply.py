"""The talker's reply: checked, made into two files for the store, and read back from them.

The WAV and the arrays are media files of the rollout, so a record stays light, and they are written, counted, checked
for damage and deleted as any other file is.
"""

import hashlib
import io
import math
import wave
from typing import Literal

import msgspec
import numpy as np
from msgspec import Raw, Struct, structs

from turnbridge.engine.protocol import MAX_LOGPROB, MISSING_LOGPROB, Talker
from turnbridge.errors import Damaged, DamagedMedia, EngineError
from turnbridge.media import MediaFile
from turnbridge.rollout.records import ARRAYS_MIME, StoredSpeech, TurnRecord
from turnbridge.store import Rollout
from turnbridge.wire.arrays import Floats, IntRows, Ints, to_msgpack, unpack
from turnbridge.wire.sampling import Int32
from turnbridge.wire.speech import Speech, SpeechOptions, SpeechSummary


class _Reply(Struct):
    token_ids: list[Int32]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    codes: list[list[Int32]]
    wav: bytes


class _Arrays(Struct):
    token_ids: Ints
    logprobs: Floats
    codes: IntRows


def checked_speech(sent: Raw, asked: SpeechOptions, talker: Talker | None) -> tuple[StoredSpeech, list[MediaFile]]:
    """What the record keeps, and the files to store with it. `sent` is the `speech` of the engine's reply."""
    assert talker and asked.voice and asked.sampling
    if not sent:
        raise EngineError("The engine sent a reply without its speech.")
    try:
        reply = msgspec.json.decode(sent, type=_Reply)
    except ValueError as error:
        raise EngineError(f"The engine's speech cannot be read: {str(error)[:300]}") from error
    arrays = _checked_arrays(reply, asked.sampling.max_tokens or 0, talker)
    seconds = _checked_seconds(reply.wav, len(arrays.codes), talker)
    wav, packed = _file("audio/wav", reply.wav), _file(ARRAYS_MIME, to_msgpack(arrays))
    summary = SpeechSummary(
        voice=asked.voice, sampling=asked.sampling, finish_reason=reply.finish_reason, seconds=seconds, hash=wav.hash
    )
    return StoredSpeech(summary, packed.hash), [wav, packed]


def _file(mime: str, data: bytes) -> MediaFile:
    return MediaFile(hashlib.sha256(data).hexdigest(), mime, data)


def _checked_arrays(reply: _Reply, max_tokens: int, talker: Talker) -> _Arrays:
    ids, logprobs, rows = reply.token_ids, reply.logprobs, reply.codes
    if not 0 < len(ids) <= max_tokens:
        raise EngineError(f"The talker sent {len(ids)} tokens, where 1 to {max_tokens} were due.")
    if len(logprobs) != len(ids) or not MISSING_LOGPROB < min(logprobs) <= max(logprobs) <= MAX_LOGPROB:
        raise EngineError("The talker did not send a logprob for each of its tokens.")
    has_stopped = ids[-1] == talker.stop_token_id
    if has_stopped != (reply.finish_reason == "stop") or not (has_stopped or ids[-1] < talker.codebook_size):
        raise EngineError(f"The talker's last token, {ids[-1]}, does not fit its finish_reason, {reply.finish_reason}.")
    if any(len(row) != talker.num_codebooks for row in rows) or [row[0] for row in rows] != ids[:-1]:
        raise EngineError("The talker's codes do not fit the tokens that it sampled.")
    codes = np.array(rows, np.int32).reshape(len(rows), talker.num_codebooks)
    if (codes >= talker.codebook_size).any():
        raise EngineError(f"The talker sent a code outside its codebook of {talker.codebook_size}.")
    return _Arrays(np.array(ids, np.int32), np.array(logprobs, np.float64), codes)


def _checked_seconds(wav: bytes, num_frames: int, talker: Talker) -> float:
    try:
        with wave.open(io.BytesIO(wav)) as file:
            form = file.getnchannels(), file.getsampwidth(), file.getframerate()
            num_samples: int = file.getnframes()
            is_whole = len(file.readframes(num_samples)) == 2 * num_samples
    except (wave.Error, EOFError, RuntimeError) as error:
        raise EngineError("The engine's speech is not a WAV file.") from error
    if form != (1, 2, talker.sample_rate) or not is_whole:
        raise EngineError(f"The engine's speech is not a whole WAV file of 16 bits, mono, at {talker.sample_rate} Hz.")
    if math.ceil(num_samples / talker.samples_per_frame) != num_frames:  # the decoder cuts the last frame short
        raise EngineError(f"The engine's waveform has {num_samples} samples, which does not fit {num_frames} frames.")
    return num_samples / talker.sample_rate


def wire_speech(record: TurnRecord, wav: MediaFile | None, packed: MediaFile) -> Speech:
    assert record.speech
    return Speech(
        **structs.asdict(record.speech.summary),
        **structs.asdict(msgspec.msgpack.decode(packed.data, type=_Arrays, dec_hook=unpack)),
        turn=record.id,
        url=wav.url.decode() if wav else None,
    )


def read_speech(record: TurnRecord, rollout: Rollout, *, with_wav: bool = True) -> Speech:
    """It may be called from any thread."""
    assert record.speech
    try:
        wav = rollout.read_media(record.speech.summary.hash) if with_wav else None
        return wire_speech(record, wav, rollout.read_media(record.speech.arrays_hash))
    except DamagedMedia as error:  # no caller has these files, so no retry mends them
        raise Damaged(f"The stored speech of turn {record.id} is damaged.") from error
