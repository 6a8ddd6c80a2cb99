"""What the fake model computes. Each value depends on its position and token alone, so a stitching error shows."""

import functools

import msgspec
import numpy as np

_PERIOD = 4099


def _mix(start, token_ids):
    positions = np.arange(start, start + len(token_ids))
    return (positions * 1543 + np.asarray(token_ids, dtype=np.int64) * 769) % _PERIOD


def logprobs(start, token_ids):
    """The logprobs of tokens that stand from expanded position `start` on. All are negative and exact in float32."""
    return ((_mix(start, token_ids) + 1).astype(np.float32) / np.float32(-997)).tolist()


def top_logprobs(position, token_id, count):
    """`(id, logprob)` pairs, best first: `count` of them, and the token itself if it is not among those."""
    (own,), first = logprobs(position, [token_id]), position % 97
    others = [(first + rank, -(rank + 1) / 2) for rank in range(count + 1) if first + rank != token_id][:count]
    ranked = sorted([(int(token_id), own), *others], key=lambda pair: -pair[1])
    return [pair for rank, pair in enumerate(ranked) if rank < count or pair[0] == token_id]


def sampling_mask(position, token_id):
    """The one to four ids that sampling kept, the sampled one among them."""
    return sorted({token_id, *range(position % 97, position % 97 + (position + token_id) % 4)})


class Routing(msgspec.Struct, frozen=True):
    layers: int = 3
    top_k: int = 2
    experts: int = 8
    dtype: str | None = None  # by default vLLM's choice: uint8, or uint16 above 256 experts

    def rows(self, start, token_ids):
        """The `[tokens, layers, top_k]` experts of tokens that stand from expanded position `start` on."""
        return _table(self)[_mix(start, token_ids)]


@functools.cache
def _table(routing):
    first = np.random.default_rng(0).integers(routing.experts, size=(_PERIOD, routing.layers, 1))
    experts = (first + np.arange(routing.top_k)) % routing.experts
    return experts.astype(routing.dtype or ("uint8" if routing.experts <= 256 else "uint16"))
