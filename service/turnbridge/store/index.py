"""The SQLite index. A thing exists exactly when it has a row here."""

import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from turnbridge.errors import StorageFull
from turnbridge.rollout.records import ModelIdentity
from turnbridge.store.files import Files
from turnbridge.store.listing import SUMMARY_COLUMNS, Listing, json_text, read_summary
from turnbridge.store.schema import prepare_database
from turnbridge.store.turns import SET_TOTALS, StoredNode, Totals, decode_node, encode_node
from turnbridge.wire.rollouts import FinishRequest, RolloutOptions, RolloutSummary

_ADD_TURN = f"""UPDATE rollouts SET {SET_TOTALS}, updated_at = ?, num_turns = num_turns + 1, size = ?,
    media_size = media_size + ? WHERE seq = ?"""


class RolloutRow(Struct, frozen=True):
    seq: int
    id: str
    options: RolloutOptions
    """Without `metadata`, which can change."""
    options_size: int
    seed_index: int
    """How many rollouts with its group and seed came before it."""
    model: ModelIdentity


@contextmanager
def writing() -> Iterator[None]:
    """Turns a full or read-only disk into the contract's error."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = error.errno if isinstance(error, OSError) else error.sqlite_errorname
        if cause in (errno.EROFS, errno.EACCES, "SQLITE_READONLY"):
            raise StorageFull("The data folder cannot be written: it is read-only.") from error
        if cause not in (errno.ENOSPC, errno.EDQUOT, "SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            raise
        raise StorageFull("The disk is full. Delete rollouts to go on.") from error


class Index:
    """Each writing method is one transaction. Only `listing` may be used from other threads."""

    def __init__(self, files: Files, model: ModelIdentity, *, fsync: bool) -> None:
        path = files.folder / "index.sqlite3"
        path.touch(0o600)
        self.listing = Listing(path)
        self._db = sqlite3.connect(path)
        self.close = self._db.close
        try:
            prepare_database(self._db, files)
            rows = self._db.execute("SELECT id, json FROM models")
            self._models = {id: msgspec.json.decode(json, type=ModelIdentity) for id, json in rows}
            self._model_id = self._register(model)
            self._finish_order = int(self.read_meta("finish_order") or 0)
            self._db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        except Exception:
            self.close()
            raise

    def _register(self, model: ModelIdentity) -> int:
        """The id of the model being served. What format 1 did not keep of that model is filled in."""
        known = (id for id, other in self._models.items() if not model.differences(other))
        id = next(known, len(self._models) + 1)
        if self._models.get(id) != model:
            with self._db as db:
                db.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (id, json_text(model)))
            self._models[id] = model
        return id

    def read_meta(self, key: str) -> str | None:
        return next((value for (value,) in self._db.execute("SELECT value FROM meta WHERE key = ?", (key,))), None)

    def write_meta(self, key: str, value: str) -> None:
        with writing(), self._db as db:
            db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))

    def create(self, rollout_id: str, options: RolloutOptions, seed_index: int, now: float) -> None:
        metadata = json_text(options.metadata or {})
        with writing(), self._db as db:
            seq = db.execute(
                'INSERT INTO rollouts (id, created_at, updated_at, "group", group_size, metadata, seed_index, model) '
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (rollout_id, now, now, options.group, options.group_size, metadata, seed_index, self._model_id),
            ).lastrowid
            fixed = msgspec.structs.replace(options, metadata=None)
            db.execute("INSERT INTO options VALUES (?, ?)", (seq, msgspec.json.encode(fixed)))

    def next_seed_index(self, group: str, seed: int | None) -> int:
        sql = """SELECT max(seed_index) + 1 FROM rollouts JOIN options ON rollout = seq
            WHERE "group" = ? AND json_extract(CAST(json AS TEXT), '$.sampling.seed') IS ?"""
        return self._db.execute(sql, (group, seed)).fetchone()[0] or 0

    def find(self, rollout_id: str) -> RolloutRow | None:
        sql = "SELECT seq, json, seed_index, model FROM rollouts JOIN options ON rollout = seq WHERE id = ?"
        for seq, json, seed_index, model in self._db.execute(sql, (rollout_id,)).fetchall():
            options = msgspec.json.decode(json, type=RolloutOptions)
            return RolloutRow(seq, rollout_id, options, len(json), seed_index, self._models[model])
        return None

    def find_by_key_hint(self, hint: str) -> str | None:
        return next((id for (id,) in self._db.execute("SELECT id FROM rollouts WHERE key_hint = ?", (hint,))), None)

    def summary(self, rollout: RolloutRow) -> RolloutSummary:
        sql = f"SELECT {SUMMARY_COLUMNS} FROM rollouts WHERE seq = ?"
        return read_summary(self._db.execute(sql, (rollout.seq,)).fetchone())

    def turn_rewards(self, rollout: RolloutRow) -> dict[str, float]:
        return dict(self._db.execute("SELECT turn, reward FROM turn_rewards WHERE rollout = ?", (rollout.seq,)))

    def nodes(self, rollout: RolloutRow) -> list[StoredNode]:
        rows = self._db.execute("SELECT node, delivered FROM turns WHERE rollout = ? ORDER BY offset", (rollout.seq,))
        return [msgspec.structs.replace(decode_node(node), delivered=bool(delivered)) for node, delivered in rows]

    def add_turn(
        self, rollout: RolloutRow, node: StoredNode, totals: Totals, media: Mapping[str, int], now: float
    ) -> None:
        """`media` has the size of each file that came with the turn and is new to the rollout."""
        with self._db as db:
            row = (rollout.seq, node.record.offset, node.delivered, encode_node(node))
            db.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", row)
            for key, size in media.items():
                db.execute("INSERT OR IGNORE INTO media VALUES (?, ?)", (key, size))
                db.execute("INSERT INTO media_refs VALUES (?, ?)", (rollout.seq, key))
            end = node.routing.offset + node.routing.size
            db.execute(_ADD_TURN, (*totals.row(), now, end, sum(media.values()), rollout.seq))

    def update_turn(self, rollout: RolloutRow, node: StoredNode) -> None:
        with writing(), self._db as db:
            row = (node.delivered, encode_node(node), rollout.seq, node.record.offset)
            db.execute("UPDATE turns SET delivered = ?, node = ? WHERE rollout = ? AND offset = ?", row)

    def finish(self, rollout: RolloutRow, request: FinishRequest, now: float) -> None:
        """Only the first finish gives it a place in the finish order.

        The place is the time in microseconds, or one above the last if the clock is behind. A counter would not do: a
        power cut or a new data folder would set it back, and a reader's cursor would then skip rollouts.
        """
        metadata = json_text(self.summary(rollout).metadata | (request.metadata or {}))
        self._finish_order = order = max(self._finish_order + 1, int(now * 1e6))
        rewards = [(rollout.seq, *item) for item in (request.turn_rewards or {}).items()]
        with writing(), self._db as db:
            db.execute(
                "UPDATE rollouts SET finished = 1, reward = coalesce(?, reward), failed = coalesce(?, failed), "
                "metadata = ?, updated_at = ?, finished_at = coalesce(finished_at, ?), "
                "finish_order = coalesce(finish_order, ?) WHERE seq = ?",
                (request.reward, request.failed, metadata, now, now, order, rollout.seq),
            )
            db.executemany("INSERT OR REPLACE INTO turn_rewards VALUES (?, ?, ?)", rewards)
            db.execute("INSERT OR REPLACE INTO meta VALUES ('finish_order', ?)", (str(order),))

    def has_media(self, media_hash: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM media WHERE hash = ?", (media_hash,)).fetchall())

    def media_of(self, rollout: RolloutRow) -> list[str]:
        return [key for (key,) in self._db.execute("SELECT hash FROM media_refs WHERE rollout = ?", (rollout.seq,))]

    def own_media(self, rollout: RolloutRow) -> dict[str, int]:
        """The files that no other rollout refers to, with their sizes."""
        sql = """SELECT hash, size FROM media_refs AS own JOIN media USING (hash) WHERE rollout = ?1
            AND NOT EXISTS (SELECT 1 FROM media_refs WHERE hash = own.hash AND rollout != ?1)"""
        return dict(self._db.execute(sql, (rollout.seq,)))

    def delete(self, rollout: RolloutRow, own_media: Iterable[str]) -> None:
        with self._db as db:
            db.execute("DELETE FROM rollouts WHERE seq = ?", (rollout.seq,))
            for table in ("options", "turns", "turn_rewards", "media_refs"):
                db.execute(f"DELETE FROM {table} WHERE rollout = ?", (rollout.seq,))
            db.executemany("DELETE FROM media WHERE hash = ?", ((key,) for key in own_media))

    def compact_log(self) -> None:
        """Gives the space of SQLite's write-ahead log back to the disk."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def totals(self) -> tuple[int, int]:
        """The number of rollouts, and the bytes of their turns and media."""
        sql = "SELECT count(*), total(size) + (SELECT total(size) FROM media) FROM rollouts"
        count, size = self._db.execute(sql).fetchone()
        return count, int(size)
