"""A rollout's API key. It is derived rather than stored, so that it is checked without opening the rollout.

A key is `tbr-ID_PROOF`, so that it also says which rollout, and through the id which replica. Rollouts from format 1
keep the key that they were given, `tbr-PROOF`. The index finds them by the start of the proof.
"""

import re

from blake3 import blake3

_KEY = re.compile(r"tbr-(?:([A-Za-z0-9-]+_[0-9a-f]+)_)?([0-9a-f]{48})")


def proof_of(rollout_id: str, secret: bytes) -> str:
    return blake3(rollout_id.encode(errors="replace"), key=secret).hexdigest(24)


def hint_of(proof: str) -> str:
    """What the index keeps. The rest is compared in constant time."""
    return proof[:16]


def write_key(rollout_id: str | None, proof: str) -> str:
    return f"tbr-{rollout_id}_{proof}" if rollout_id else f"tbr-{proof}"


def read_key(key: str) -> tuple[str | None, str] | None:
    """The id, if the key has one, and the proof. None if it is no rollout's key."""
    found = _KEY.fullmatch(key)
    return (found[1], found[2]) if found else None
