"""The one function that a user writes for any trainer, and how a plug-in runs it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

from turnbridge.client import AsyncClient, AsyncRollout, BridgeError, Sample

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

    The rollout is deleted, also when the episode raises or is cancelled. With `keep` it is only finished.
    """
    rollout = await client.create(**options)
    try:
        await rollout.finish(await episode(rollout, row))
        return await rollout.samples(messages=messages, routed_experts=routed_experts)
    finally:
        # A failure here must not hide the episode's own error, or lose its samples.
        with suppress(BridgeError):
            await (rollout.finish() if keep else rollout.delete())
