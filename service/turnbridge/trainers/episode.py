"""The one function that a user writes for any trainer, and how a plug-in runs it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

from turnbridge.client import AsyncClient, AsyncRollout, Sample

CLEAN_UP_SECONDS = 30
"""A service that is down must not hold up the error that says so."""

Row = Mapping[str, Any]
"""One row of the trainer's dataset, with all its columns."""

Episode = Callable[[AsyncRollout, Row], Awaitable[SupportsFloat | None]]
"""`async def episode(rollout, row)` plays one problem in a new rollout, and returns its reward.

It takes turns with `rollout.turn`, or hands `rollout.base_url` and `rollout.api_key` to a harness. It returns None if
it has set the reward with `rollout.finish`, or if the trainer computes the reward. It does not export or delete.
"""


async def play(
    client: AsyncClient,
    episode: Episode,
    row: Row,
    options: Mapping[str, Any],
    *,
    keep: bool = False,
    messages: bool = False,
    routed_experts: bool = True,
) -> list[Sample]:
    """Run the episode in a new rollout with these options, and return one sample for each branch.

    An episode that calls `rollout.finish(failed=True)` has no samples. The rollout is deleted, also when the episode
    raises or is cancelled. With `keep` it stays, and is then marked as failed.
    """
    creating, is_whole = asyncio.create_task(client.create(**options)), False
    try:
        rollout = await asyncio.shield(creating)  # cancelled halfway, it would leave a rollout whose id nobody has
        summary = await rollout.finish(await episode(rollout, row))
        is_whole = True
        return [] if summary.failed else await rollout.samples(messages=messages, routed_experts=routed_experts)
    finally:
        if not (keep and is_whole):
            cleaning = asyncio.create_task(_clean_up(creating, keep))
            try:
                await asyncio.shield(cleaning)
            finally:
                await cleaning  # also if this task was cancelled meanwhile


async def _clean_up(creating: Awaitable[AsyncRollout], keep: bool) -> None:
    """A failure here must not hide the episode's own error, or lose its samples."""
    with suppress(Exception):
        async with asyncio.timeout(CLEAN_UP_SECONDS):
            rollout = await creating
            await (rollout.finish(failed=True) if keep else rollout.delete())
