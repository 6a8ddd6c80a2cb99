"""A turn as it is stored, and the totals that a rollout's row keeps of its turns."""

import msgspec
from msgspec import Struct

from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Digest, Node
from turnbridge.store.files import Extent
from turnbridge.wire.tokens import oldest_version


class Base(Struct, frozen=True, array_like=True, gc=False):
    """The earlier turn of the same parent that holds the start of a turn's record and digests."""

    turn: str
    num_digests: int
    lengths: tuple[int, ...]
    """How much of each of the record's sequences that start is. `turn_file.py` lists them."""
    size: int
    """About how many bytes it has."""


class SharedRouting(Struct, frozen=True, array_like=True, gc=False):
    """A turn's routing starts with all that `turn` shares of others, and then with `part` of that turn's own."""

    turn: str
    part: Extent
    size: int
    """Of both together."""


class StoredNode(Node, kw_only=True):
    """A node, and where its turn is in the rollout's file. The two extents hold only what it does not share."""

    record: Extent
    routing: Extent
    base: Base | None = None
    shared_routing: SharedRouting | None = None

    @property
    def own_digests(self) -> list[Digest]:
        return self.digests[self.base.num_digests :] if self.base else self.digests


def encode_node(node: StoredNode) -> bytes:
    return msgspec.msgpack.encode(msgspec.structs.replace(node, digests=node.own_digests))


decode_node = msgspec.msgpack.Decoder(StoredNode).decode
"""The node that this gives has only its own digests."""


def encode_record(record: TurnRecord) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except OverflowError:  # a tool's schema can hold an integer that only JSON can
        return msgspec.json.encode(record)


def decode_record(data: bytes) -> TurnRecord:
    if data.startswith(b"{"):
        return msgspec.json.decode(data, type=TurnRecord)
    return msgspec.msgpack.decode(data, type=TurnRecord)


class Totals(Struct, frozen=True):
    """Over all the turns of a rollout, so that it can be judged, sorted and plotted without reading them."""

    num_tokens: int = 0
    num_sampled: int = 0
    num_cut: int = 0
    num_forks: int = 0
    num_bad_calls: int = 0
    weight_versions: tuple[str, ...] = ()

    def plus(self, record: TurnRecord) -> "Totals":
        tokens = record.tokens
        return Totals(
            self.num_tokens + tokens.end - tokens.start,
            self.num_sampled + tokens.num_sampled,
            self.num_cut + (record.finish_reason == "length"),
            self.num_forks + (record.fork is not None),
            self.num_bad_calls + bool(record.call_errors),
            tuple(dict.fromkeys([*self.weight_versions, *(span.version for span in tokens.weight_versions)])),
        )

    def row(self) -> tuple[int | str, ...]:
        """The values for `SET_TOTALS`."""
        *counts, versions = msgspec.structs.astuple(self)
        return *counts, msgspec.json.encode(versions).decode(), oldest_version(versions)


SET_TOTALS = ", ".join(f"{column} = ?" for column in (*Totals.__struct_fields__, "oldest_version"))
