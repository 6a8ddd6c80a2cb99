"""One stored rollout: reading and appending its turns, so that a crash or a full disk leaves nothing half-written."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from turnbridge.chat import Setup
from turnbridge.concurrency import HEAVY, offload
from turnbridge.errors import (
    BudgetExceeded,
    Damaged,
    DamagedMedia,
    ModelChanged,
    RolloutFinished,
    RolloutNotFound,
    StorageFull,
)
from turnbridge.history.cache import HistoryCache
from turnbridge.logs import fields
from turnbridge.media import MediaFile
from turnbridge.rollout.records import ModelIdentity, TurnRecord, common_length
from turnbridge.rollout.tree import Branch, Digest, Node, Tree
from turnbridge.settings import Settings
from turnbridge.store.files import Files, unlink_all
from turnbridge.store.index import Index, RolloutRow, writing
from turnbridge.store.rollout_media import IncomingMedia, RolloutMedia
from turnbridge.store.turn_file import PreparedTurn, SpooledRows, TurnFile
from turnbridge.store.turns import StoredNode, Totals
from turnbridge.wire.rollouts import FinishRequest, RolloutSummary
from turnbridge.wire.tokens import Fork, RoutedExperts

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BRANCHES = 16
_MAX_VERIFIED = 65536
_CANDIDATES = 4
"""How many of a parent's newest turns are searched for the one that a new turn has most in common with."""
_RECORD_COST = 16  # a stored byte, decoded and written as JSON, in the units of `offload`


class Folder(Struct):
    """What the rollouts of one data folder share."""

    index: Index
    files: Files
    settings: Settings
    model: ModelIdentity
    """The one being served."""
    num_rollouts: int
    num_bytes: int
    num_writing: int = 0
    """The bytes of writes that have passed the space check, and may not show on the disk yet."""
    verified: OrderedDict[str, tuple[tuple[int, int], frozenset[str]]] = msgspec.field(default_factory=OrderedDict)
    """By rollout: its file's stamp when every checksum in it was last known, and the turns that were damaged."""
    finish_waiters: set[asyncio.Event] = msgspec.field(default_factory=set)
    """Each is set whenever a rollout is finished."""


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


async def _to_the_end(work: Awaitable[T]) -> T:
    """A thread cannot be cancelled. Waiting for it keeps it from making its file after that has been removed."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


class Rollout:
    """Get one from `Store.open`. The `read_` methods may be called from any thread, and the rest from the loop only."""

    def __init__(self, row: RolloutRow, folder: Folder) -> None:
        self.id = row.id
        self.options = row.options
        self.options_size = row.options_size
        self.seed_index = row.seed_index
        self.setup = row.options.setup
        self.model = row.model
        """The one that it was created under."""
        self.history_cache = HistoryCache()
        self.lock = asyncio.Lock()
        """Hold it to append a turn, to finish and to delete."""
        self._row = row
        self._folder = folder
        self._index, self._files = folder.index, folder.files
        self._turns = TurnFile(row.id, folder.files, folder.index.nodes(row))
        self._nodes = self._turns.nodes
        self._branches: OrderedDict[str, Branch] = OrderedDict()
        self.media = RolloutMedia(folder.index.media_of(row), folder.index, folder.files)
        self.tree = Tree(self._nodes.values())
        summary = self.summary()
        self._totals = msgspec.convert(summary, Totals, from_attributes=True)
        self._num_bytes = summary.bytes
        self.is_finished = summary.finished
        self.is_deleted = False

    @property
    def weight(self) -> int:
        """About how much memory it holds."""
        tree = 1024 * len(self.tree.nodes) + 384 * self._turns.num_digests + 8 * self.tree.num_digests
        roots = (node for node in map(self._nodes.__getitem__, self._branches) if node.parent is None)
        setups = self._turns.records_size(roots)  # a branch keeps its root's tools and template arguments
        caches = self.history_cache.weight + 2 * self._turns.cached_size + setups
        return 4096 + 8 * self.options_size + tree + caches + sum(branch.weight for branch in self._branches.values())

    def summary(self) -> RolloutSummary:
        return self._index.summary(self._row)

    def turn_rewards(self) -> dict[str, float]:
        return self._index.turn_rewards(self._row)

    def require_exists(self) -> None:
        if self.is_deleted:
            raise RolloutNotFound(f"Rollout {self.id} has been deleted.")

    def require_open(self) -> None:
        self.require_exists()
        if self.is_finished:
            raise RolloutFinished(f"Rollout {self.id} is finished, and takes no more turns.")

    def require_same_model(self) -> None:
        if changed := self.model.differences(self._folder.model):
            raise ModelChanged(
                f"Rollout {self.id} was made under another {' and '.join(changed)}, so the engine cannot take its "
                "tokens. It can still be finished and exported."
            )

    # Reading

    def read_records(self, nodes: Sequence[Node], *, with_routing: bool = False) -> list[TurnRecord]:
        with self._noting_damage():
            records = self._turns.read_records(nodes)
        return list(map(TurnRecord.with_routing, records, self.read_routing(nodes))) if with_routing else records

    def read_routing(self, nodes: Sequence[Node]) -> Iterator[bytes]:
        """Each turn's, whole."""
        with self._noting_damage():
            yield from map(self._turns.read_routing, nodes)

    def stream_routing(self, turn_id: str) -> Iterator[bytes]:
        """One turn's, in pieces of at most 1 MiB. Damage is raised only after the pieces that hold it."""
        with self._noting_damage():
            yield from self._turns.stream_routing(turn_id)

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except Damaged:
            self.require_exists()
            self._folder.verified.pop(self.id, None)
            raise

    def read_media(self, media_hash: str) -> MediaFile:
        if file := self.media.read(media_hash):
            return file
        self.require_exists()
        raise DamagedMedia(f"The stored media file {media_hash} is damaged. Sending it again mends it.")

    async def records(self, nodes: Sequence[Node], *, with_routing: bool = False) -> list[TurnRecord]:
        cost = HEAVY if with_routing else self._turns.records_size(nodes)
        return await offload(cost, self.read_records, nodes, with_routing=with_routing)

    def closest_turn(
        self, parent: str | None, digests: Sequence[Digest], fork: Fork | None, damaged: Collection[str]
    ) -> Node | None:
        """The stored turn of this parent whose messages start most like these. Of equals it takes the newest."""
        rival = self._nodes.get(fork.turn or "") if fork else None
        candidates = [*reversed(self.tree.children[parent][-_CANDIDATES:]), *filter(None, [rival])]
        intact = (node for node in candidates if node.parent == parent and node.id not in damaged)
        return max(intact, key=lambda node: common_length(node.digests, digests), default=None)

    async def branch(self, turn_id: str) -> Branch:
        """The last few branches are kept, and any other is built from the nearest of them."""
        if turn_id not in self._branches:
            path = self.tree.path(turn_id)
            known = max((at + 1 for at, node in enumerate(path) if node.id in self._branches), default=0)
            base = self._branches[path[known - 1].id] if known else None
            cost = _RECORD_COST * self._turns.records_size(path[known:])
            self._keep_branch(turn_id, await offload(cost, self._read_branch, base, path[known:]))
        self._branches.move_to_end(turn_id)
        return self._branches[turn_id]

    def _read_branch(self, base: Branch | None, nodes: list[Node]) -> Branch:
        records = self.read_records(nodes)
        return (base or Branch(records[0].setup or Setup())).extended(records)

    def _keep_branch(self, turn_id: str, branch: Branch) -> None:
        self._branches[turn_id] = branch
        if len(self._branches) > _MAX_BRANCHES:
            self._branches.popitem(last=False)

    # Damage, as a power cut leaves it

    async def damaged_turns(self, *, with_media: bool = False) -> frozenset[str]:
        """The turns that cannot be read whole, and all that follow them.

        The file is read only if it is new to this process, or something else has changed it.
        """
        stamp, damaged = self._folder.verified.get(self.id, (None, frozenset()))
        if self._nodes and stamp != self._files.stamp("rollouts", self.id):
            async with self.lock:
                damaged = await offload(self._turns.size, self._find_damage, list(self._nodes.values()))
                self._note_verified(damaged)
        if with_media and (hashes := sorted(self.media.hashes)):
            damaged = await asyncio.to_thread(self._find_media_damage, list(self._nodes.values()), hashes, damaged)
        self.require_exists()
        return damaged

    async def require_exportable(self, picked: Sequence[str]) -> frozenset[str]:
        """The damaged turns. It raises if one of those `picked` is among them, or if they leave no sample at all."""
        wanted = {self.tree.get(turn_id, "leaf").id for turn_id in picked}
        damaged = await self.damaged_turns(with_media=True)
        if wanted & damaged or (damaged and not wanted and not self.tree.leaves(self.tree.nodes.keys() - damaged)):
            raise Damaged(f"The stored turns or media of rollout {self.id} are damaged.", "leaf" if wanted else None)
        return damaged

    def _find_damage(self, nodes: list[StoredNode]) -> frozenset[str]:
        return self._with_descendants(nodes, self._turns.find_damage(nodes))

    def _find_media_damage(self, nodes: list[StoredNode], hashes: list[str], known: frozenset[str]) -> frozenset[str]:
        if not (lost := {key for key in hashes if self.media.read(key) is None}):
            return known
        records = (self.read_records([node])[0] for node in nodes if node.id not in known)
        holders = {record.id for record in records if not lost.isdisjoint(record.file_hashes)}
        return self._with_descendants(nodes, holders | known)

    def _with_descendants(self, nodes: list[StoredNode], damaged: set[str]) -> frozenset[str]:
        for node in nodes:
            if node.parent in damaged:
                damaged.add(node.id)
        if damaged and not self.is_deleted:
            log.error("stored turns damaged", extra=fields(rollout=self.id, turns=len(damaged)))
        return frozenset(damaged)

    def _note_verified(self, damaged: frozenset[str]) -> None:
        verified = self._folder.verified
        verified[self.id] = self._files.stamp("rollouts", self.id), damaged
        verified.move_to_end(self.id)
        if len(verified) > _MAX_VERIFIED:
            verified.popitem(last=False)

    # Writing

    def require_room(self, num_bytes: int = 0, num_messages: int = 0) -> None:
        """Raises unless the rollout's own bounds leave room for this much more."""
        settings = self._folder.settings
        if self._num_bytes + num_bytes > settings.max_rollout_bytes:
            raise BudgetExceeded(
                f"This rollout holds {self._num_bytes} bytes, and the turn would take it past "
                f"{settings.max_rollout_bytes:d} (max_rollout_bytes)."
            )
        if self._turns.num_digests + num_messages > settings.max_rollout_messages:
            raise BudgetExceeded(
                f"A rollout may store {settings.max_rollout_messages} messages (max_rollout_messages)."
            )

    @contextmanager
    def _disk_space(self, size: int) -> Iterator[None]:
        folder, least = self._folder, self._folder.settings.min_free_bytes
        if (free := self._files.free_bytes() - folder.num_writing) - size < least:
            raise StorageFull(
                f"The disk has {free} bytes free. The turn takes {size}, and {least:d} must stay (min_free_bytes)."
            )
        folder.num_writing += size
        try:
            yield
        finally:
            folder.num_writing -= size

    async def spool(self, rows: RoutedExperts, cleanup: ExitStack) -> SpooledRows:
        """Moves rows that have to wait for `append` out of memory. `cleanup` removes their file."""
        self.require_room(len(rows.data))
        path = self._files.spool_path(self.id)
        cleanup.callback(_discard, path)
        with self._disk_space(len(rows.data)), writing():
            extent = await _to_the_end(offload(len(rows.data), self._files.spool, path, rows.data))
        return SpooledRows(shape=rows.shape, dtype=rows.dtype, start=rows.start, path=path, extent=extent)

    async def append(
        self,
        node: Node,
        record: TurnRecord,
        routing: Sequence[RoutedExperts],
        media: Sequence[MediaFile],
        branch: Branch,
    ) -> None:
        """Writes the files, then the index. Hold the lock, and do not cancel this.

        `routing` has the record's rows in pieces, and `branch` is the parent's.
        """
        turns, offset = self._turns, self._turns.size
        stamp, damaged = self._folder.verified.get(self.id, (None, frozenset()))
        was_verified = not offset or stamp == self._files.stamp("rollouts", self.id)
        closest = self.closest_turn(node.parent, node.digests, node.fork, damaged) if was_verified else None
        incoming = self.media.incoming(media)

        def write(turn: PreparedTurn) -> StoredNode:
            incoming.stage()
            return turns.write(turn)

        with self._noting_damage():
            cost = 4 * len(record.tokens.expanded) + (turns.cost_of_sharing(closest) if closest else 0)
            turn = await offload(cost, turns.prepare, node, record, routing, closest)
            growth, size = turn.size + sum(incoming.sizes.values()), turn.size + incoming.num_bytes
            self.require_room(growth, turn.num_digests)
            with self._disk_space(size), self._undone_on_error(offset, incoming):
                stored = await offload(HEAVY if self._files.fsync else size, write, turn)
                incoming.publish()
                totals = self._totals.plus(record)
                self._index.add_turn(self._row, stored, totals, incoming.sizes, time.time())
        self._totals = totals
        self.media.add(incoming)
        turns.add(stored, record, routing)
        self.tree.add(stored)
        if not stored.base:  # most siblings, and the forks of a harness that edits every step, are never continued
            self._keep_extended(stored, branch.extended([record]))
        self._num_bytes += growth
        self._folder.num_bytes += turn.size + incoming.num_bytes
        if was_verified:
            self._note_verified(damaged)

    @contextmanager
    def _undone_on_error(self, offset: int, incoming: IncomingMedia) -> Iterator[None]:
        try:
            with writing():
                yield
        except Exception:
            with suppress(OSError):  # on a read-only disk, the next write and the next start clean up
                self._files.truncate(self.id, offset)
                incoming.undo()
            raise

    def _keep_extended(self, node: StoredNode, branch: Branch) -> None:
        """Keeps its branch and its parent's, for a next turn or a sibling. Older ones are seldom asked for."""
        if node.parent and (grandparent := self._nodes[node.parent].parent):
            self._branches.pop(grandparent, None)
        if node.parent and node.parent in self._branches:
            self._branches[node.parent] = self._branches[node.parent].within(branch)
        self._keep_branch(node.id, branch)

    def update(self, node: Node, **changes: Any) -> None:
        """Changes a node's fields. Nothing changes once the rollout is finished, so that its exports repeat."""
        if self.is_deleted or self.is_finished or all(getattr(node, name) == changes[name] for name in changes):
            return
        for name, value in changes.items():
            setattr(node, name, value)
        with suppress(StorageFull):  # there is no caller to tell
            self._index.update_turn(self._row, self._nodes[node.id])

    def finish(self, request: FinishRequest) -> None:
        """Finishing again changes only what the request gives."""
        self.require_exists()
        for turn_id in request.turn_rewards or ():
            self.tree.get(turn_id, "turn_rewards")
        self._index.finish(self._row, request, time.time())
        self.is_finished = True
        for waiter in self._folder.finish_waiters:
            waiter.set()
        self._branches.clear()
        self.history_cache = HistoryCache()

    def delete(self) -> asyncio.Future[None]:
        """It is gone when this returns. The future ends when its disk space is free, which takes longer."""
        self.require_exists()
        media = self._index.own_media(self._row)
        names = [("rollouts", self.id), *(("media", name) for name in media)]
        try:
            links = self._remove_rows(names, media)
        except StorageFull:
            self._files.release_space()
            with suppress(StorageFull), writing():
                self._index.compact_log()
            links = self._remove_rows(names, media)
        self.is_deleted = True
        unlink_all(self._files.path(*name) for name in names)
        self._folder.verified.pop(self.id, None)
        self._folder.num_rollouts -= 1
        self._folder.num_bytes -= self._turns.size + sum(media.values())
        return asyncio.shield(offload(self._turns.size + 2**18 * len(links), unlink_all, links))

    def _remove_rows(self, names: list[tuple[str, str]], media: Iterable[str]) -> list[Path]:
        links: list[Path] = []
        try:
            with writing():
                links.extend(self._files.mark_for_removal(*name) for name in names)
                self._index.delete(self._row, media)
        except Exception:
            unlink_all(links)  # they would hold the space through a later delete
            raise
        return links
