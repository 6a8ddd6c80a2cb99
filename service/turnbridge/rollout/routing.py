"""Joining packed routing rows."""

from collections.abc import Sequence

import numpy as np

from turnbridge.rollout.exchange import Rows


def join_rows(pieces: Sequence[Rows]) -> Rows:
    """The pieces end to end, in a dtype wide enough for all of them."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    dtype = np.result_type(*{piece.dtype for piece in pieces}).name
    parts = (p.data if p.dtype == dtype else np.frombuffer(p.data, p.dtype).astype(dtype).data for p in pieces)
    return Rows(b"".join(parts), (sum(piece.shape[0] for piece in pieces), *first.shape[1:]), dtype, first.start)
