"""A rollout's turns as a tree, with no tokens in it."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from turnbridge.errors import TurnNotFound
from turnbridge.rollout.marks import Mark
from turnbridge.wire.tokens import Fork


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """Checksummed bytes in the rollout's file."""

    offset: int
    size: int
    checksum: bytes


class Node(Struct, frozen=True):
    """Stored with each turn."""

    id: str
    parent: str | None
    place: bytes
    """A digest of its path of sibling numbers from the root."""
    marks: list[Mark]
    """A root's setup, then the tail's messages, then the reply."""
    fork: Fork | None
    key: str | None
    """Its request's `Idempotency-Key`."""
    fingerprint: bytes | None
    """A digest of its request, where a retry may ask for it again."""
    record: Extent
    routing: Extent


class Tree:
    def __init__(self, nodes: Iterable[Node] = (), undelivered: Iterable[str] = ()) -> None:
        self.nodes: dict[str, Node] = {}
        """Oldest first."""
        self.undelivered = set(undelivered)
        self.by_key: dict[str, Node] = {}
        self.by_fingerprint: dict[bytes, list[Node]] = defaultdict(list)
        self.num_marks = 0
        self._children: dict[str | None, list[Node]] = defaultdict(list)
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        self.nodes[node.id] = node
        self._children[node.parent].append(node)
        self.num_marks += len(node.marks)
        if node.key is not None:
            self.by_key[node.key] = node
        if node.fingerprint is not None:
            self.by_fingerprint[node.fingerprint].append(node)

    @property
    def end(self) -> int:
        """Where the next turn goes in the rollout's file."""
        last = next(reversed(self.nodes.values()), None)
        return last.routing.offset + last.routing.size if last else 0

    def get(self, turn_id: str, param: str | None = None) -> Node:
        if turn_id not in self.nodes:
            raise TurnNotFound(f"This rollout has no turn {turn_id[:100]!r}.", param)
        return self.nodes[turn_id]

    def children(self, turn_id: str | None) -> list[Node]:
        return self._children.get(turn_id, [])

    def path(self, turn_id: str | None) -> list[Node]:
        """From the root through this turn."""
        path = []
        while turn_id is not None:
            path.append(self.nodes[turn_id])
            turn_id = path[-1].parent
        return path[::-1]

    def leaves(self) -> list[Node]:
        """The ends of the branches, oldest first, as if undelivered turns were not there."""
        shown = [node for node in self.nodes.values() if node.id not in self.undelivered]
        parents = {node.parent for node in shown}
        return [node for node in shown if node.id not in parents]
