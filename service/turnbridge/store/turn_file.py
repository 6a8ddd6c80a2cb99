"""One rollout's file: each turn's record and routing, less what the turn has in common with an earlier one.

Siblings and forks repeat the start of another turn of the same parent. A harness that keeps only its last screenshots
repeats nearly its whole history at every step. Such a turn stores where that start is, and then only the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from turnbridge.errors import Damaged
from turnbridge.rollout.records import TurnRecord, common_length, widened
from turnbridge.rollout.tree import Node
from turnbridge.store.files import Extent, Files
from turnbridge.store.turns import Base, SharedRouting, StoredNode, decode_record, encode_record
from turnbridge.wire.arrays import Buffer
from turnbridge.wire.tokens import RoutedExperts

_LEAST_SHARED = 1024
"""Bytes of token ids that are worth sharing on their own."""


class SharedRows(RoutedExperts, frozen=True, kw_only=True):
    """The first rows of a stored turn."""

    turn: str

    @classmethod
    def of(cls, turn_id: str, rows: RoutedExperts, num_rows: int) -> "SharedRows":
        return cls(turn=turn_id, shape=(num_rows, *rows.shape[1:]), dtype=rows.dtype, start=rows.start)


class SpooledRows(RoutedExperts, frozen=True, kw_only=True):
    """Rows that wait in a file of their own until their turn is stored."""

    path: Path
    extent: Extent
    stored: list[SharedRows] = msgspec.field(default_factory=list)
    """Siblings start with the same rows. Once one is stored, this has its routing through the last of these rows."""


class PreparedTurn(msgspec.Struct, frozen=True):
    node: Node
    base: Base | None
    shared: SharedRouting | None
    record: bytes
    routing: Sequence[RoutedExperts]
    """The pieces that have to be written, in `dtype`."""
    dtype: str
    size: int
    """How many bytes the file grows by."""

    @property
    def num_digests(self) -> int:
        return len(self.node.digests) - (self.base.num_digests if self.base else 0)


def _sequences(record: TurnRecord) -> list[Any]:
    """The fields whose start can be shared. `Base.lengths` has a number for each."""
    tokens = record.tokens
    setup, prefill = ([] if value is None else [value] for value in (record.setup, record.prefill))
    return [setup, prefill, record.messages, tokens.expanded, tokens.logical or b"", tokens.content, tokens.media]


def _with_sequences(record: TurnRecord, sequences: Sequence[Any]) -> TurnRecord:
    setup, prefill, messages, expanded, logical, content, media = sequences
    return structs.replace(
        record,
        setup=setup[0] if setup else None,
        prefill=prefill[0] if prefill else None,
        messages=messages,
        tokens=structs.replace(record.tokens, expanded=expanded, logical=logical or None, content=content, media=media),
    )


def _common_lengths(record: TurnRecord, other: TurnRecord) -> list[int]:
    """Only the tail counts, so that siblings whose replies start alike still share the same lengths."""
    ours, num_sampled = _sequences(record), 4 * record.tokens.num_sampled
    lengths = list(map(common_length, ours, _sequences(other)))
    if record.setup is not other.setup and msgspec.json.encode(record.setup) != msgspec.json.encode(other.setup):
        lengths[0] = 0  # in Python, 1 equals 1.0 and the order of keys does not count
    lengths[3:5] = (min(lengths[at], max(len(ours[at]) - num_sampled, 0)) for at in (3, 4))
    return lengths


class TurnFile:
    """It raises `Damaged` where bytes fail their checksum. Only `add` must be called from the event loop."""

    def __init__(self, rollout_id: str, files: Files, nodes: Iterable[StoredNode]) -> None:
        self.nodes: dict[str, StoredNode] = {}
        """In the order of the file."""
        self.size = 0
        self.num_digests = 0
        """Those that turns share count once."""
        self.cached_size = 0
        self._id, self._files = rollout_id, files
        self._path = files.path("rollouts", rollout_id)
        self._cached: TurnRecord | None = None
        """The last record that has a base. The next one is usually compared with it."""
        for node in nodes:
            if node.base:
                node.digests = self.nodes[node.base.turn].digests[: node.base.num_digests] + node.digests
            self.add(node)

    def add(self, node: StoredNode, record: TurnRecord | None = None, routing: Sequence[RoutedExperts] = ()) -> None:
        self.nodes[node.id] = node
        self.size = node.routing.offset + node.routing.size
        self.num_digests += len(node.own_digests)
        if record and node.base:
            self._cached, self.cached_size = record, node.base.size + node.record.size
        for num_rows, piece in zip(accumulate(piece.shape[0] for piece in routing), routing, strict=True):
            if isinstance(piece, SpooledRows) and not piece.stored and record and (rows := record.tokens.rows):
                piece.stored.append(SharedRows.of(node.id, rows, num_rows))

    # Reading

    def records_size(self, nodes: Iterable[Node]) -> int:
        """About how many bytes their records have, with what they share."""
        stored = (self.nodes[node.id] for node in nodes)
        return sum(node.record.size + (node.base.size if node.base else 0) for node in stored)

    def read_records(self, nodes: Sequence[Node]) -> list[TurnRecord]:
        cached, wanted = self._cached, dict[str, StoredNode]()
        for node in nodes:
            stored = None if cached and cached.id == node.id else self.nodes[node.id]
            while stored and stored.id not in wanted:
                wanted[stored.id] = stored
                stored = self.nodes[stored.base.turn] if stored.base else None
        read = map(decode_record, self._read([node.record for node in wanted.values()]))
        parts = dict(zip(wanted, read, strict=True))
        return [cached if cached and cached.id == node.id else self._joined(node.id, parts) for node in nodes]

    def _joined(self, turn_id: str, parts: dict[str, TurnRecord]) -> TurnRecord:
        """A base can have a base of its own. Each gives the stretch between the two lengths."""
        if (base := self.nodes[turn_id].base) is None:
            return parts[turn_id]
        pieces, ends = [_sequences(parts[turn_id])], base.lengths
        while base:
            own, base = _sequences(parts[base.turn]), self.nodes[base.turn].base
            starts = tuple(map(min, ends, base.lengths)) if base else (0,) * len(ends)
            pieces.append([items[: end - start] for items, start, end in zip(own, starts, ends, strict=True)])
            ends = starts
        columns = zip(*reversed(pieces), strict=True)
        joined = [b"".join(column) if isinstance(column[0], bytes) else list(chain(*column)) for column in columns]
        return _with_sequences(parts[turn_id], joined)

    def read_routing(self, node: Node) -> bytes:
        return b"".join(self._read(self._routing_extents(node.id)))

    def stream_routing(self, turn_id: str) -> Iterator[bytes]:
        """In pieces of at most 1 MiB. Damage is known only after the pieces that hold it."""
        return self._stream(self._path, self._routing_extents(turn_id))

    def _routing_extents(self, turn_id: str) -> list[Extent]:
        extents, shared = [self.nodes[turn_id].routing], self.nodes[turn_id].shared_routing
        while shared:
            extents.append(shared.part)
            shared = self.nodes[shared.turn].shared_routing
        return extents[::-1]

    def _read(self, extents: list[Extent]) -> Iterator[bytes]:
        return map(self._intact, self._files.read(self._id, extents))

    def _stream(self, path: Path, extents: list[Extent]) -> Iterator[bytes]:
        return map(self._intact, self._files.stream(path, extents))

    def _intact(self, data: bytes | None) -> bytes:
        if data is None:
            raise Damaged(f"A stored turn of rollout {self._id} is damaged.")
        return data

    def find_damage(self, nodes: list[StoredNode]) -> set[str]:
        """The turns whose own bytes or shared bytes fail their checksums."""
        damaged: set[str] = set()
        self._cached = None
        for node in nodes:
            sources = [source.turn for source in (node.base, node.shared_routing) if source]
            if not damaged.isdisjoint(sources) or None in self._files.stream(self._path, [node.record, node.routing]):
                damaged.add(node.id)
        return damaged

    # Writing

    def cost_of_sharing(self, closest: Node) -> int:
        """About how many bytes `prepare` handles to compare a turn with this one."""
        return self.records_size([closest]) + self.nodes[closest.id].routing.size // 8

    def prepare(
        self, node: Node, record: TurnRecord, routing: Sequence[RoutedExperts], closest: Node | None
    ) -> PreparedTurn:
        """Works out what has to be written for a turn. `record` has no routing data, and `routing` is all of it."""
        base, own = self._split(node, record, closest) if closest else (None, record)
        dtype = record.tokens.rows.dtype if record.tokens.rows else ""
        for at, piece in enumerate(routing):
            if isinstance(piece, SpooledRows) and piece.stored:
                routing = [*piece.stored, *routing[at + 1 :]]
                break
        shared = None
        if routing and isinstance(first := routing[0], SharedRows) and first.dtype == dtype:
            shared, routing = self._share_routing(first.turn, first.num_bytes), routing[1:]
        data = encode_record(own)
        size = len(data) + sum(structs.replace(piece, dtype=dtype).num_bytes for piece in routing)
        return PreparedTurn(node, base, shared, data, routing, dtype, size)

    def _split(self, node: Node, record: TurnRecord, closest: Node) -> tuple[Base | None, TurnRecord]:
        (other,) = self.read_records([closest])
        lengths, holder = _common_lengths(record, other), self.nodes[closest.id]
        num_digests = common_length(node.digests[:-1], holder.digests)
        setup, prefill, num_messages, num_bytes, *_ = lengths
        has_setup = setup and record.setup and (record.setup.tools or record.setup.template_kwargs)
        if not (has_setup or prefill or num_messages or num_bytes >= _LEAST_SHARED):
            return None, record
        # Go back to the first turn that holds all of it. Otherwise each sibling would be read through the one before.
        while (base := holder.base) and num_digests <= base.num_digests and all(map(int.__le__, lengths, base.lengths)):
            holder = self.nodes[base.turn]
        sequences = _sequences(record)
        own = _with_sequences(record, [items[length:] for items, length in zip(sequences, lengths, strict=True)])
        if (base := self.nodes[closest.id].base) and base.lengths == tuple(lengths):
            size = base.size
        else:
            shared = [items[:length] for items, length in zip(sequences, lengths, strict=True)]
            size = len(encode_record(_with_sequences(record, shared)))
        return Base(holder.id, num_digests, tuple(lengths), size), own

    def _share_routing(self, turn_id: str, size: int) -> SharedRouting:
        node = self.nodes[turn_id]
        while (shared := node.shared_routing) and size <= shared.size:
            if size == shared.size:
                return shared
            node = self.nodes[shared.turn]
        num_own = size - (shared.size if shared else 0)
        return SharedRouting(node.id, node.routing.start(num_own, self._stream(self._path, [node.routing])), size)

    def write(self, turn: PreparedTurn) -> StoredNode:
        """The turn is stored once the index has this node."""
        pieces = (data for piece in turn.routing for data in self._data_of(piece, turn.dtype))
        record, routing = self._files.append(self._id, self.size, turn.record, pieces)
        return StoredNode(
            **structs.asdict(turn.node), record=record, routing=routing, base=turn.base, shared_routing=turn.shared
        )

    def _data_of(self, rows: RoutedExperts, dtype: str) -> Iterator[Buffer]:
        pieces: Iterable[bytes] = [rows.data]
        if isinstance(rows, SpooledRows):
            pieces = self._stream(rows.path, [rows.extent])
        elif isinstance(rows, SharedRows):  # they are narrower than the turn's own, and have to be copied
            pieces = [self.read_routing(self.nodes[rows.turn])[: rows.num_bytes]]
        return (widened(structs.replace(rows, data=data), dtype) for data in pieces)
