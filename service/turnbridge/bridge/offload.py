"""Keeping the event loop free of large work, without paying for a thread on small work."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

TEXT_COST = 64
"""Tokenising a character costs about as much as decoding, hashing and writing this many bytes."""
HEAVY = 2**21
"""The bytes that take a few milliseconds."""


async def offload(cost: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return work(*args, **kwargs) if cost < HEAVY else await asyncio.to_thread(work, *args, **kwargs)
