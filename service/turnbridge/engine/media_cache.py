"""Our guess at which files the engine has cached. A wrong guess costs one more request, never a wrong result."""

import time
from collections import OrderedDict
from collections.abc import Iterable

_CAPACITY = 65536
_MISSES_BEFORE_BACKOFF = 8
_BACKOFF = 5.0


class SentMedia:
    """Belongs to one run of one engine."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._num_misses = 0
        self._send_all_until = 0.0

    def size_if_cached(self, media_hash: str) -> int | None:
        """The size of its data URL, if the hash alone should do."""
        return self._sizes.get(media_hash) if time.monotonic() >= self._send_all_until else None

    def accepted(self, sizes: Iterable[tuple[str, int]], *, by_hash: bool) -> None:
        for media_hash, size in sizes:
            self._sizes[media_hash] = size
            self._sizes.move_to_end(media_hash)
        while len(self._sizes) > _CAPACITY:
            self._sizes.popitem(last=False)
        if by_hash:
            self._num_misses = 0

    def missed(self) -> None:
        """After a pause each rollout misses once. Misses with no hit between them mean that nothing is cached."""
        self._num_misses += 1
        if self._num_misses >= _MISSES_BEFORE_BACKOFF:
            self._num_misses = 0
            self._send_all_until = max(self._send_all_until, time.monotonic() + _BACKOFF)

    def refuses_hashes(self) -> None:
        self._send_all_until = float("inf")
