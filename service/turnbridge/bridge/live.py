"""A rollout while it is in memory. All but its flights can be rebuilt from the store."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from itertools import count

from blake3 import blake3

from turnbridge.bridge.flight import Flight
from turnbridge.bridge.offload import offload
from turnbridge.bridge.shortcuts import Shortcuts
from turnbridge.chat import Setup
from turnbridge.errors import RolloutFinished, RolloutNotFound, StorageFull
from turnbridge.rollout.branch import Branch
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Node
from turnbridge.store import RolloutRow, Store
from turnbridge.store.store import writing

_MAX_BRANCHES = 16
_RECORD_COST = 16  # a stored byte, decoded and written as JSON, in the units of `offload`


class LiveRollout:
    def __init__(self, row: RolloutRow, store: Store) -> None:
        self.row = row
        self.id = row.id
        self.options = row.options
        self.setup = row.options.setup
        self.tree = store.index.tree(row)
        self.is_finished = store.index.summary(row).finished
        self.is_deleted = False
        self.flights: dict[str, Flight] = {}
        """By turn id, oldest first, until each has ended and no request waits for it."""
        self.failed: set[bytes] = set()
        """Fingerprints whose latest attempt stored nothing, so that a retry must not replay an earlier twin."""
        self.shortcuts = Shortcuts()
        """History matching's memory of recent requests."""
        self.lock = asyncio.Lock()
        """Held while a turn is stored, and to finish or delete."""
        self.num_users = 0
        self.counted_weight = 0
        self.last_used = 0.0
        self._store = store
        self._branches: OrderedDict[str, Branch] = OrderedDict()

    @property
    def weight(self) -> int:
        """About how much memory it holds."""
        tree = 1024 * len(self.tree.nodes) + 384 * self.tree.num_marks + self.shortcuts.weight
        return 4096 + 8 * self.row.options_size + tree + sum(branch.weight for branch in self._branches.values())

    def require_exists(self) -> None:
        if self.is_deleted:
            raise RolloutNotFound(f"Rollout {self.id} has been deleted.")

    def require_open(self) -> None:
        self.require_exists()
        if self.is_finished:
            raise RolloutFinished(f"Rollout {self.id} is finished, and takes no more turns.")

    def free_place(self, parent: str | None) -> bytes:
        """The first sibling's place under `parent` that no stored or running turn has."""
        above = self.tree.nodes[parent].place if parent else b""
        taken = {node.place for node in self.tree.children(parent)} | {flight.place for flight in self.flights.values()}
        places = (blake3(b"%s/%d" % (above, number)).digest(16) for number in count())
        return next(place for place in places if place not in taken)

    async def records(self, nodes: list[Node]) -> list[TurnRecord]:
        return await offload(sum(node.record.size for node in nodes), self._store.records, self.row, nodes)

    async def branch(self, turn_id: str) -> Branch:
        if turn_id not in self._branches:
            path = self.tree.path(turn_id)
            known = max((at + 1 for at, node in enumerate(path) if node.id in self._branches), default=0)
            base = self._branches[path[known - 1].id] if known else None
            cost = _RECORD_COST * sum(node.record.size for node in path[known:])
            self._keep(turn_id, await offload(cost, self._rebuild, base, path[known:]))
        self._branches.move_to_end(turn_id)
        return self._branches[turn_id]

    def _rebuild(self, base: Branch | None, nodes: list[Node]) -> Branch:
        records = self._store.records(self.row, nodes)
        return (base or Branch(records[0].setup or Setup())).extended(records)

    def add(self, node: Node, branch: Branch) -> None:
        """Keeps its branch and its parent's, for a next turn or a sibling. Older ones are seldom asked for."""
        self.tree.add(node)
        if node.parent and (grandparent := self.tree.nodes[node.parent].parent):
            self._branches.pop(grandparent, None)
        if node.parent and node.parent in self._branches:
            self._branches[node.parent] = self._branches[node.parent].within(branch)
        self._keep(node.id, branch)

    def _keep(self, turn_id: str, branch: Branch) -> None:
        self._branches[turn_id] = branch
        if len(self._branches) > _MAX_BRANCHES:
            self._branches.popitem(last=False)

    def set_delivered(self, turn_id: str, delivered: bool) -> None:
        """Nothing changes once the rollout is finished, so that its exports repeat."""
        if self.is_deleted or self.is_finished or delivered == (turn_id not in self.tree.undelivered):
            return
        self.tree.undelivered ^= {turn_id}
        with suppress(StorageFull), writing():  # the turn's caller has its answer, and cannot be told
            self._store.index.set_delivered(self.row, self.tree.nodes[turn_id], delivered)

    def drop_caches(self) -> None:
        self._branches.clear()
        self.shortcuts.clear()
