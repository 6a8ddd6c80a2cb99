"""What vLLM does to some models' prompts besides replacing each placeholder token. It does so only if there is media.

For Gemma 3 it puts two newlines on both sides of an image, and then merges neighbouring newline tokens in the whole
prompt. For the original InternVL it looks for a placeholder that is plain text, and takes the first that it finds.
"""

import re
from collections.abc import Sequence
from itertools import count

from msgspec import Struct

from turnbridge.wire.arrays import Buffer


def _run(ids: Sequence[int]) -> bytes:
    return b",".join(b"%d" % id for id in ids)


class Rewrites(Struct, frozen=True):
    padding: int | None = None
    """The token that vLLM puts on both sides of an item."""
    merges: tuple[tuple[int, int, int], ...] = ()
    """Two neighbours and the token that vLLM makes of them, in the order that it applies these."""
    spellings: dict[int, tuple[int, ...]] = {}
    """For a placeholder: the ordinary tokens that vLLM looks for in its place."""

    @property
    def patterns(self) -> list[tuple[int, ...]]:
        """The runs of tokens that vLLM would not leave alone."""
        return [*(merge[:2] for merge in self.merges), *self.spellings.values()]

    def spelled(self, listed: bytes) -> bytes:
        """`listed` is ids in JSON, such as `1,2,3]`."""
        for id, spelling in self.spellings.items():
            listed = re.sub(rb"%d(?<!\d%d)(?!\d)" % (id, id), _run(spelling), listed)
        return listed

    def would_change(self, history: Buffer, token_ids: list[int]) -> bool:
        """`history` is a run of ids such as `1,2,3,`, which is searched without being decoded."""
        listed = b",%s%s," % (history, _run(token_ids))
        return any(b",%s," % _run(pattern) in listed for pattern in self.patterns)

    def masked(self, ids: list[int]) -> tuple[list[int], int]:
        """The ids with each pattern broken, and the filler that has replaced its last token."""
        taken = {*(id for pattern in self.patterns for id in pattern), *self.spellings}
        filler, masked = next(id for id in count() if id not in taken), list(ids)
        for pattern in self.patterns:
            for end in [at + 1 for at, id in enumerate(ids) if id == pattern[-1]]:
                if tuple(ids[max(end - len(pattern), 0) : end]) == pattern:
                    masked[end - 1] = filler
        return masked, filler

    def unmerged(self, inside: list[int], placeholder: int) -> list[int]:
        """An item's range as it was before the merges, which may have changed the padding at its ends, or taken it."""
        if self.padding is None or not inside:
            return inside
        if placeholder not in inside[:2]:  # an image that is cut into crops starts with a sentence
            return [*inside[:-1], self.padding]
        return [self.padding, *inside[inside.index(placeholder) : -1], self.padding]

    def merged(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """The ids after the merges, and the place in them of each id that was given."""
        places = list(range(len(ids)))
        for left, right, joined in self.merges:
            after: list[int] = []
            moves = []
            for id in ids:
                if id == right and after and after[-1] == left:
                    after[-1] = joined
                else:
                    after.append(id)
                moves.append(len(after) - 1)
            ids, places = after, [moves[place] for place in places]
        return ids, places
