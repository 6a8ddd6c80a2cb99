"""Joining packed routing rows, in a dtype wide enough for all of them."""

from collections.abc import Sequence

import numpy as np

from turnbridge.rollout.exchange import Rows
from turnbridge.rollout.records import RowLayout


def joined_layout(pieces: Sequence[Rows] | Sequence[RowLayout]) -> RowLayout:
    first = pieces[0]
    dtype = np.result_type(*{piece.dtype for piece in pieces}).name
    return RowLayout((sum(piece.shape[0] for piece in pieces), *first.shape[1:]), dtype, first.start or 0)


def widened(data: bytes | memoryview, dtype: str, wider: str) -> bytes | memoryview:
    return data if dtype == wider else np.frombuffer(data, dtype).astype(wider).tobytes()


def join_rows(pieces: Sequence[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    layout = joined_layout(pieces)
    data = b"".join(widened(piece.data, piece.dtype, layout.dtype) for piece in pieces)
    return Rows(data, layout.shape, layout.dtype, layout.start)
