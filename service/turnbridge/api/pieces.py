"""A large reply, made and written a piece at a time, so that it neither fills memory nor holds up the event loop."""

from collections.abc import AsyncGenerator, Iterable, Iterator

import pybase64

from turnbridge.concurrency import HEAVY, offload
from turnbridge.wire.arrays import Buffer

BATCH = 2**20

Pieces = Iterator[Buffer]


def as_base64(pieces: Iterable[Buffer]) -> Pieces:
    """A batch at a time. Base64 joins only at multiples of three bytes."""
    left = b""
    for whole in pieces:
        piece = memoryview(whole)
        for at in range(0, len(piece), BATCH):
            data = memoryview(left + piece[at : at + BATCH]) if left else piece[at : at + BATCH]
            cut = len(data) - len(data) % 3
            left = bytes(data[cut:])
            yield pybase64.b64encode(data[:cut])
    yield pybase64.b64encode(left)


def batches(pieces: Iterable[Buffer]) -> Iterator[tuple[bytes, bool]]:
    """Large enough to be worth a trip to a thread, and small enough to write without holding up the loop.

    Each comes with whether it is the last, which saves a small reply its second trip.
    """
    batch: list[memoryview] = []
    size = 0
    for piece in pieces:
        for at in range(0, len(piece), BATCH):
            batch.append(memoryview(piece)[at : at + BATCH])
            size += len(batch[-1])
            if size >= BATCH:
                yield b"".join(batch), False
                batch, size = [], 0
    yield b"".join(batch), True


async def encoded(pieces: Iterable[Buffer], cost: int = HEAVY) -> AsyncGenerator[bytes]:
    """The batches of these pieces. `cost` is that of making them all, in the units of `offload`."""
    remaining, is_last = batches(pieces), False
    while not is_last:
        batch, is_last = await offload(cost, remaining.__next__)
        yield batch
