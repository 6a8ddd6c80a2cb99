"""Keeps the index and the files in step, so that a crash or a full disk leaves nothing half-written."""

import errno
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from turnbridge.errors import StartupError, StorageFull
from turnbridge.media.files import MediaFile
from turnbridge.rollout.flatten import StoredTurn
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Extent, Node
from turnbridge.settings import Settings
from turnbridge.store.files import Files
from turnbridge.store.folder import DATABASE, Reserve, lock_folder, prepare_database
from turnbridge.store.index import Index, RolloutRow
from turnbridge.wire.rollouts import RolloutOptions


def _encode_record(record: TurnRecord) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except OverflowError:  # a tool's schema can hold an integer that only JSON can
        return msgspec.json.encode(record)


def _decode_record(data: bytes) -> TurnRecord:
    if data.startswith(b"{"):
        return msgspec.json.decode(data, type=TurnRecord)
    return msgspec.msgpack.decode(data, type=TurnRecord)


@contextmanager
def writing() -> Iterator[None]:
    """Turns a full disk into the contract's error."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageFull("The disk is full. Delete rollouts to go on.") from error
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            raise
        raise StorageFull("The disk is full. Delete rollouts to go on.") from error


def unlink_all(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


class Written(Struct, frozen=True):
    """A turn that is in the files and not yet in the index."""

    record: Extent
    routing: Extent
    staged: dict[str, Path]


class Store:
    """`write` and the reading methods may be called from any thread. The rest belong to the thread that opened it."""

    def __init__(self, settings: Settings, fingerprint: dict[str, str]) -> None:
        folder = self._folder = settings.data_dir.expanduser().resolve()
        self._min_free = settings.min_free_bytes
        try:
            with ExitStack() as stack:
                self._reserve = Reserve(stack.enter_context(lock_folder(folder)))
                (folder / DATABASE).touch(0o600)
                db = stack.enter_context(closing(sqlite3.connect(folder / DATABASE)))
                self.secret = prepare_database(db, folder, fingerprint)
                db.execute(f"PRAGMA synchronous = {'FULL' if settings.fsync else 'NORMAL'}")
                self.index = Index(db, folder / DATABASE)
                self.files = Files(folder, fsync=settings.fsync)
                self._recover()
                self.num_rollouts, self.num_bytes = self.index.totals()
                self.close: Callable[[], None] = stack.pop_all().close
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot open the data folder {folder}: {error}") from error

    def _recover(self) -> None:
        for link, kind, name in self.files.pending():
            if not (self.index.has_media(name) if kind == "media" else self.index.find(name)):
                self.files.path(kind, name).unlink(missing_ok=True)
            link.unlink()

    def free_bytes(self) -> int:
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize

    def require_space(self, *, for_rollout: bool = False) -> None:
        """New rollouts are refused first, so that those under way can end."""
        needed = self._min_free * (2 if for_rollout else 1)
        if (free := self.free_bytes()) < needed:
            what = "new rollouts" if for_rollout else "turns"
            raise StorageFull(f"The disk has {free} bytes free, and {what} need {needed} (min_free_bytes).")

    def create(self, rollout_id: str, options: RolloutOptions) -> RolloutRow:
        self.require_space(for_rollout=True)
        self._reserve.restore()
        with writing():
            row = self.index.create(rollout_id, options, time.time())
        self.num_rollouts += 1
        return row

    def write(self, rollout: RolloutRow, offset: int, turn: StoredTurn, new_media: Iterable[MediaFile]) -> Written:
        """The slow half of storing a turn. Only one `write` and `commit` of a rollout may be under way."""
        staged: dict[str, Path] = {}
        with self._undone_on_error(rollout, offset, staged):
            record, routing = self.files.append(rollout.id, offset, (_encode_record(turn.record), turn.routing or b""))
            for file in new_media:
                staged[file.hash] = self.files.stage_media(file)
        return Written(record, routing, staged)

    def commit(
        self, rollout: RolloutRow, node: Node, written: Written, media: Sequence[MediaFile], *, delivered: bool
    ) -> None:
        # Other rollouts may have stored or deleted the same files since `write`.
        new, staged = [file for file in media if not self.index.has_media(file.hash)], written.staged
        with self._undone_on_error(rollout, node.record.offset, staged, [file.hash for file in new]):
            for file in new:
                if file.hash not in staged:
                    staged[file.hash] = self.files.stage_media(file)
                self.files.publish_media(staged[file.hash], file.hash)
            if new:
                self.files.sync("media")
            self.index.add_turn(rollout, node, delivered, {file.hash: len(file.data) for file in media}, time.time())
        unlink_all(staged.values())
        self.num_bytes += node.record.size + node.routing.size + sum(len(file.data) for file in new)

    @contextmanager
    def _undone_on_error(
        self, rollout: RolloutRow, offset: int, staged: dict[str, Path], published: Sequence[str] = ()
    ) -> Iterator[None]:
        try:
            with writing():
                yield
        except Exception:
            self.files.truncate(rollout.id, offset)
            unlink_all([*(self.files.path("media", name) for name in published), *staged.values()])
            raise

    def delete(self, rollout: RolloutRow) -> list[Path]:
        """Returns the last links to its files. Removing them takes time, and may be done in any thread."""
        media = self.index.own_media(rollout)
        names = [("rollouts", rollout.id), *(("media", name) for name in media)]

        def remove_rows() -> tuple[int, list[Path]]:
            links: list[Path] = []
            try:
                with writing():
                    links.extend(self.files.doom(*name) for name in names)
                    return self.index.delete(rollout, media), links
            except Exception:
                unlink_all(links)  # they would hold the space through a later delete
                raise

        try:
            size, links = remove_rows()
        except StorageFull:
            self._reserve.release()
            with suppress(StorageFull), writing():
                self.index.compact_log()
            size, links = remove_rows()
        unlink_all(self.files.path(*name) for name in names)
        self.num_rollouts -= 1
        self.num_bytes -= size + sum(media.values())
        return links

    def records(self, rollout: RolloutRow, nodes: Sequence[Node]) -> list[TurnRecord]:
        extents = [node.record for node in nodes]
        return list(map(_decode_record, self.files.read(rollout.id, extents))) if nodes else []

    def turns(self, rollout: RolloutRow, nodes: Sequence[Node]) -> list[StoredTurn]:
        routing = self.files.read(rollout.id, [node.routing for node in nodes])
        return list(map(StoredTurn, self.records(rollout, nodes), routing))
