"""A rollout's turns as a tree with no tokens in it, and one branch of it in the form that the next turn needs."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec
from blake3 import blake3
from msgspec import Struct, field, structs

from turnbridge.chat import Role, Setup
from turnbridge.errors import TurnNotFound
from turnbridge.render.types import Previous
from turnbridge.rollout.records import PlacedMedia, TurnRecord, unpack_ids
from turnbridge.wire.arrays import Buffer, to_json
from turnbridge.wire.tokens import Fork


class Digest(Struct, frozen=True, array_like=True, gc=False):
    """Hashes that identify a message, or a root's tools and template arguments. See `history/digests.py`."""

    role: Role | Literal["setup"]
    extra: bytes
    """The media of a message, the calls of a reply, or the tools of a setup."""
    readings: tuple[tuple[bytes, bytes | None], ...]
    """Its text and its reasoning. A reply with inline reasoning tags can be read in two ways."""


class Rebuilt(Struct, frozen=True, array_like=True, gc=False):
    """Says that a turn's tail starts with earlier messages rendered again. See `turn/rebuild.py`."""

    requested_parent: str | None
    num_inherited: int
    """How many of the turn's digests stand for those messages."""


class Node(Struct, kw_only=True):
    """What is kept in memory of every turn. Its last three fields change as callers come and go, and no others."""

    id: str
    parent: str | None
    position: bytes = field(name="place")
    """A hash of its path of sibling numbers from the root. Seeds are mixed with it."""
    digests: list[Digest] = field(name="marks")
    """A root's setup, then the tail's messages, then the reply."""
    joined: Digest | None = None
    """Where the tail ends in an assistant message: that message and the reply as one."""
    extends_reply: bool = False
    """Whether it continues its parent's cut reply. `joined` is then that whole message."""
    rebuilt: Rebuilt | None = None
    call_ids: tuple[str, ...] = ()
    fork: Fork | None
    label: str | None = None
    key: str | None
    """Its request's `Idempotency-Key`."""
    fingerprint: bytes | None
    """A hash of its request, where a retry may ask for it again."""
    delivered: bool = True
    """False while no caller has had the reply."""
    attempt: int = 0
    """The highest retry count of the requests that have had it."""
    is_sole: bool = True
    """False once an identical request has run beside it or after it."""

    @property
    def requested_parent(self) -> str | None:
        return self.rebuilt.requested_parent if self.rebuilt else self.parent

    @property
    def num_inherited(self) -> int:
        return self.rebuilt.num_inherited if self.rebuilt else 0

    @property
    def request_sizes(self) -> tuple[int, ...]:
        """How many of its digests can stand before its reply, which may come back joined to the last of them."""
        return (len(self.digests) - 1, len(self.digests) - 2) if self.joined else (len(self.digests) - 1,)


class Tree:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: dict[str, Node] = {}
        """Oldest first."""
        self.children: dict[str | None, list[Node]] = {None: []}
        self.successors: dict[str | None, list[Node]] = {None: []}
        """The turns that were requested after each one. They are its children, unless their branch was rebuilt."""
        self.continuations: dict[str, list[Node]] = {}
        """For a turn whose reply was cut: the turns that continued that message, directly or not."""
        self.by_key: dict[str, Node] = {}
        self.by_fingerprint: dict[bytes, list[Node]] = defaultdict(list)
        self.num_digests = 0
        self._positions: set[bytes] = set()
        self._free_numbers: dict[str | None, list[int]] = {}
        """For each parent, a heap of sibling numbers that no running turn has. All above its largest are free too."""
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        self.nodes[node.id] = node
        self.children[node.id], self.successors[node.id] = [], []
        self.children[node.parent].append(node)
        self.successors[node.requested_parent].append(node)
        self._positions.add(node.position)
        self.num_digests += len(node.digests)
        if node.extends_reply:
            first = next(above for above in reversed(self.path(node.parent)) if not above.extends_reply)
            self.continuations.setdefault(first.id, []).append(node)
        if node.key is not None:
            self.by_key[node.key] = node
        elif node.fingerprint is not None:
            self.by_fingerprint[node.fingerprint].append(node)

    def get(self, turn_id: str, param: str | None = None) -> Node:
        if turn_id not in self.nodes:
            raise TurnNotFound(f"This rollout has no turn {turn_id[:100]!r}.", param)
        return self.nodes[turn_id]

    def path(self, turn_id: str | None) -> list[Node]:
        """From the root through this turn."""
        path = []
        while turn_id is not None:
            path.append(self.nodes[turn_id])
            turn_id = path[-1].parent
        return path[::-1]

    def num_messages(self, turn_id: str | None) -> int:
        """How many messages the branch through this turn has."""
        return max(sum(len(node.digests) for node in self.path(turn_id)) - 1, 0)  # one digest is the setup's

    def leaves(self, among: Collection[str]) -> list[Node]:
        """Of these turns, the delivered ones that no other such turn comes after. Oldest first."""
        ends: list[Node] = []
        continued: set[str | None] = set()
        for node in reversed(self.nodes.values()):  # children before their parents
            if node.id in continued:
                continued.add(node.parent)
            elif node.delivered and node.id in among:
                continued.add(node.parent)
                ends.append(node)
        return ends[::-1]

    @contextmanager
    def reserve_position(self, parent: str | None) -> Iterator[bytes]:
        """The first position under `parent` that no stored or running turn has."""
        above = self.nodes[parent].position if parent else b""
        free = self._free_numbers.setdefault(parent, [0])
        while True:
            number = heapq.heappop(free)
            if not free:
                free.append(number + 1)
            if (position := blake3(b"%s/%d" % (above, number)).digest(16)) not in self._positions:
                break
        try:
            yield position
        finally:
            if position not in self._positions:
                heapq.heappush(free, number)


def _json_run(packed: bytes) -> bytes:
    """Ids as `1,2,3,`: runs join into the inside of a JSON list."""
    return to_json(unpack_ids(packed))[1:-1] + b","


def unpack_json_run(run: Buffer) -> list[int]:
    return msgspec.json.decode(b"[%s]" % run[:-1], type=list[int])


class Branch(Struct, frozen=True):
    """Everything from a root through one turn. With only `setup` given, it is the empty branch before a root.

    Its token ids are kept as ready JSON, so that sending a long history to the engine costs only a copy of bytes.
    """

    setup: Setup
    previous: Previous | None = None
    logical: Buffer = b""
    expanded: Buffer = b""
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

    def last_ids(self, count: int) -> list[int]:
        return unpack_json_run(self.expanded)[-count:] if count else []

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
            previous=Previous(last.whole_reply, last.carry),
            logical=logical,
            expanded=expanded,
            num_tokens=last.tokens.end,
            media=media,
            call_ids=self.call_ids.union(call.id for call in calls),
            num_rows=rows.start + rows.shape[0] if rows else 0,
            row_shape=rows.shape[1:] if rows else None,
            has_sampling_mask=last.tokens.sampling_mask is not None,
            has_reasoning=self.has_reasoning or any(record.whole_reply.reasoning for record in records),
        )
