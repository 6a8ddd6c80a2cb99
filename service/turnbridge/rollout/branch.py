"""A branch's history in the form that the next turn needs, so that using it costs only a copy of bytes."""

from collections.abc import Sequence

from msgspec import Struct, structs

from turnbridge.chat import Setup
from turnbridge.render.types import Previous
from turnbridge.rollout.records import PlacedMedia, TurnRecord, unpack_ids
from turnbridge.wire.arrays import to_json


def _json_run(packed: bytes) -> bytes:
    """Ids as `1,2,3,`: runs join into the inside of a JSON list."""
    return to_json(unpack_ids(packed))[1:-1] + b","


class Branch(Struct, frozen=True):
    """Everything from a root through one turn. With only `setup` given, it is the empty branch before a root."""

    setup: Setup
    previous: Previous | None = None
    logical: bytes | memoryview = b""
    expanded: bytes | memoryview = b""
    """The same object as `logical` until there is media."""
    num_tokens: int = 0
    media: tuple[PlacedMedia, ...] = ()
    call_ids: frozenset[str] = frozenset()
    num_rows: int = 0
    row_shape: tuple[int, int] | None = None
    has_sampling_mask: bool | None = None
    has_reasoning: bool = False
    """Whether a sampled reply on it has reasoning."""

    @property
    def weight(self) -> int:
        """About how much memory it holds of its own."""
        ids = len(self.logical) + len(self.expanded) * bool(self.media) if isinstance(self.logical, bytes) else 0
        return ids + 64 * len(self.call_ids) + 2048

    def within(self, descendant: "Branch") -> "Branch":
        """The same branch, sharing the memory of a longer one."""
        return structs.replace(
            self,
            logical=memoryview(descendant.logical)[: len(self.logical)],
            expanded=memoryview(descendant.expanded)[: len(self.expanded)],
        )

    def extended(self, records: Sequence[TurnRecord]) -> "Branch":
        last = records[-1]
        media = self.media + tuple(item for record in records for item in record.tokens.media)
        runs = [_json_run(record.tokens.expanded) for record in records]
        expanded = logical = b"".join([self.expanded, *runs])
        if media:
            own = (record.tokens.logical for record in records)
            runs = [_json_run(ids) if ids else run for ids, run in zip(own, runs, strict=True)]
            logical = b"".join([self.logical, *runs])
        calls = (call for record in records for message in (*record.messages, record.reply) for call in message.calls)
        rows = last.tokens.rows
        return Branch(
            setup=self.setup,
            previous=Previous(last.reply, last.carry),
            logical=logical,
            expanded=expanded,
            num_tokens=last.tokens.end,
            media=media,
            call_ids=self.call_ids.union(call.id for call in calls),
            num_rows=rows.start + rows.shape[0] if rows else 0,
            row_shape=rows.shape[1:] if rows else None,
            has_sampling_mask=last.tokens.sampling_mask is not None,
            has_reasoning=self.has_reasoning or any(record.reply.reasoning for record in records),
        )
