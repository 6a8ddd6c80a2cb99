"""From logical tokens and `content_parts` to the prompt that the model sees, through the media cache."""

import hashlib
import io

import av
import msgspec
import pybase64
from PIL import Image

from tests.support.fake_engine.faults import Refusal

_MODALITIES = {"image_url": "image", "audio_url": "audio", "video_url": "video"}


class Seen(msgspec.Struct, frozen=True):
    """A media item as the model saw it. With a stale uuid, that is not the file that the request meant."""

    modality: str
    sha256: str
    offset: int
    length: int
    is_embed: list[bool] | None


class MediaCache:
    """vLLM has one cache in its frontend and one in its core, and assumes that they hold the same items."""

    def __init__(self):
        self.digests = {}
        self.frontend_only = set()


class Prompt:
    def __init__(self, checkpoint, options, cache, body):
        self._checkpoint, self._options, self._cache = checkpoint, options, cache
        self._new = {}  # what this request would add to the cache
        self._keys = []
        self._num_decoded = 0
        items = [(modality, self._digests(modality, parts)) for modality, parts in self._sort_parts(body).items()]
        try:
            self.token_ids, self.media = self._expand(body["token_ids"], items)
        except Refusal:
            cache.digests |= self._new
            cache.frontend_only |= self._new.keys()
            raise

    def reach_core(self):
        """Cache the new media, and fail once on any that a refused request left in the frontend alone."""
        if lost := self._cache.frontend_only.intersection(self._keys):
            self._cache.frontend_only -= lost
            for key in lost:
                del self._cache.digests[key]
            raise Refusal("Internal server error", 500)
        self._cache.digests |= self._new

    def _sort_parts(self, body):
        shape, by_modality = self._options.shape, {}
        for part in body.get("content_parts") or [] if shape != "old-prime-rl" else []:
            modality = _MODALITIES.get(part.get("type"))
            if modality is None and shape == "0.32":
                continue
            if modality is None:
                raise Refusal("Unsupported content_parts type.")
            if shape == "rust" and "url" not in part:
                raise Refusal("Failed to deserialize the JSON body into the target type: missing field `url`")
            by_modality.setdefault(modality, []).append(part)
            limit = self._options.max_media if modality in self._checkpoint.pad_ids else 0
            if len(by_modality[modality]) > limit:
                message = f"At most {limit} {modality}(s) may be provided in one prompt. (parameter={modality})"
                raise Refusal(message, param=modality)
        return by_modality

    def _digests(self, modality, parts):
        digests, missing = [], []
        for index, part in enumerate(parts):
            sent = hashlib.sha256(self._read(modality, part["url"])).hexdigest() if part.get("url") else None
            key = (modality, part.get("uuid") or sent)
            self._keys.append(key)
            if key in self._cache.digests:
                digests.append(self._cache.digests[key])
            elif sent:
                digests.append(self._new.setdefault(key, sent))
            else:
                missing.append(str(index))
        if missing:
            raise Refusal(f"Cache miss for {modality} at index {', '.join(missing)} but data is not provided.")
        return digests

    def _read(self, modality, url):
        header, _, payload = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise Refusal("The fake engine takes base64 data URLs only.")
        try:
            data = pybase64.b64decode(payload, validate=True)
        except ValueError as error:
            raise Refusal(str(error)) from error
        if modality == "image" and data.startswith(b"\x89PNG"):
            self._num_decoded += 4 * int.from_bytes(data[16:20]) * int.from_bytes(data[20:24])
            if self._num_decoded > self._options.max_decode_bytes:
                raise Refusal("Request decoded media exceeds VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES.")
        if self._options.decode_media:
            try:
                _decode(modality, data)
            except (OSError, ValueError, IndexError, av.FFmpegError) as error:
                raise Refusal(f"Failed to load {modality}: {error}") from error
        return data

    def _expand(self, logical_ids, items):
        """Items bind to placeholders in order within a modality. Spare placeholders stay as they are."""
        places = []
        for modality, digests in items:
            position = -1
            for index, digest in enumerate(digests):
                try:
                    position = logical_ids.index(self._checkpoint.pad_ids[modality], position + 1)
                except ValueError:
                    raise Refusal(f"Failed to apply prompt replacement for mm_items['{modality}'][{index}]") from None
                places.append((position, modality, digest))
        token_ids, media, done = [], [], 0
        for position, modality, digest in sorted(places):
            start, end, replacement = self._replace(logical_ids, position, modality, digest)
            token_ids += logical_ids[done:start]
            is_embed = [token_id == logical_ids[position] for token_id in replacement]
            media.append(Seen(modality, digest, len(token_ids), len(replacement), None if all(is_embed) else is_embed))
            token_ids += replacement
            done = end
        return (token_ids + logical_ids[done:] if places else logical_ids), media

    def _replace(self, logical_ids, position, modality, digest):
        """The span of logical tokens that stands for one item, and the tokens that take its place."""
        checkpoint = self._checkpoint
        pads = [logical_ids[position]] * (self._options.media_tokens or 2 + int(digest[:8], 16) % 8)
        if modality == "video" and checkpoint.model_type.startswith("qwen3_vl"):
            frame = [logical_ids[position - 1], *pads, logical_ids[position + 1]]
            frames = [*checkpoint.encode("<0.2 seconds>"), *frame, *checkpoint.encode("<1.2 seconds>"), *frame]
            return position - 1, position + 2, frames
        if modality == "image" and checkpoint.model_type == "idefics3":
            around, whole = checkpoint.encode("<fake_token_around_image><global-img>")
            pads = [around, whole, *pads, around]
        elif modality == "image" and self._options.wrap_images:
            pads = [*checkpoint.word_ids[:2], *pads, checkpoint.word_ids[0]]
        return position, position + 1, pads


def _decode(modality, data):
    if modality == "image":
        Image.open(io.BytesIO(data)).load()
        return
    with av.open(io.BytesIO(data)) as container:
        num_frames = sum(1 for _ in container.decode(**{modality: 0}))
    if modality == "video" and num_frames < 2:
        raise ValueError("a video needs two frames")
