"""The query and the reply of `GET /overview`. It has sums and no means, so that several replicas' replies add up."""

from typing import Annotated

from msgspec import Meta, Struct

from turnbridge.wire import doc
from turnbridge.wire.rollouts import Filters

MAX_BINS = 400
MAX_SLICES = 1000


class OverviewQuery(Filters, frozen=True):
    by: Annotated[
        Annotated[str, Meta(pattern=r"^(group$|metadata\.)")] | None, doc("`group` or `metadata.KEY`, for `slices`.")
    ] = None


class Tally(Struct, frozen=True):
    """Numbers of rollouts, and then sums over them."""

    count: int
    finished: int
    failed: int
    cut: int
    forked: int
    bad_call: int
    rewarded: Annotated[int, doc("Those that have a reward.")]
    reward: Annotated[float | None, doc("Null if the sum overflows.")]
    tokens: int
    sampled: int


class Slice(Tally, frozen=True):
    value: Annotated[str, doc("What its rollouts share, as a filter spells it.")]


class Bin(Struct, frozen=True):
    """`low` and `high` are the least and the greatest value in it, so as filters they match exactly its rollouts."""

    low: float
    high: float
    count: int


class Overview(Struct, frozen=True):
    total: Tally
    reward: Annotated[list[Bin], doc(f"About {MAX_BINS} at most, each a power of ten wide. Empty ones are left out.")]
    tokens: list[Bin]
    sampled: list[Bin]
    versions: Annotated[list[Slice], doc("By weight version. A rollout counts for each version that sampled it.")]
    slices: Annotated[
        list[Slice], doc(f"By the value of `by`: the highest {MAX_SLICES}, by leading number and then as text.")
    ]
