"""The SQLite index. A thing exists exactly when it has a row here."""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from turnbridge.rollout.tree import Node, Tree
from turnbridge.wire.rollouts import ListQuery, RolloutOptions, RolloutPage, RolloutSummary

_SUMMARY = 'id, created_at, updated_at, finished, reward, "group", metadata, num_turns'
_HAS_METADATA = """EXISTS (SELECT 1 FROM json_each(metadata) WHERE key = ? AND ? =
    CASE WHEN type IN ('true', 'false', 'null') THEN type ELSE CAST(value AS TEXT) END)"""

_decode_node = msgspec.msgpack.Decoder(Node).decode


class RolloutRow(Struct, frozen=True):
    seq: int
    id: str
    options: RolloutOptions
    """Without `metadata`, which can change."""
    options_size: int


def _summary(row: Iterable[Any]) -> RolloutSummary:
    rollout_id, created_at, updated_at, finished, reward, group, metadata, num_turns = row
    metadata = msgspec.json.decode(metadata)
    return RolloutSummary(rollout_id, created_at, updated_at, bool(finished), reward, group, metadata, num_turns)


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Index:
    """Each writing method is one transaction. Only `page` and `idle` may be called from other threads."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path

    def create(self, rollout_id: str, options: RolloutOptions, now: float) -> RolloutRow:
        fixed = msgspec.structs.replace(options, metadata=None)
        encoded = msgspec.json.encode(fixed)
        with self._db as db:
            seq = db.execute(
                'INSERT INTO rollouts (id, created_at, updated_at, "group", metadata) VALUES (?, ?, ?, ?, ?)',
                (rollout_id, now, now, options.group, _text(options.metadata or {})),
            ).lastrowid
            db.execute("INSERT INTO options VALUES (?, ?)", (seq, encoded))
        assert seq is not None
        return RolloutRow(seq, rollout_id, fixed, len(encoded))

    def find(self, rollout_id: str) -> RolloutRow | None:
        sql = "SELECT seq, json FROM rollouts JOIN options ON rollout = seq WHERE id = ?"
        for seq, options in self._db.execute(sql, (rollout_id,)).fetchall():
            return RolloutRow(seq, rollout_id, msgspec.json.decode(options, type=RolloutOptions), len(options))
        return None

    def summary(self, rollout: RolloutRow) -> RolloutSummary:
        return _summary(self._db.execute(f"SELECT {_SUMMARY} FROM rollouts WHERE seq = ?", (rollout.seq,)).fetchone())

    def tree(self, rollout: RolloutRow) -> Tree:
        rows = self._db.execute("SELECT node, delivered FROM turns WHERE rollout = ? ORDER BY offset", (rollout.seq,))
        nodes = [(_decode_node(node), delivered) for node, delivered in rows]
        return Tree((node for node, _ in nodes), (node.id for node, delivered in nodes if not delivered))

    def add_turn(self, rollout: RolloutRow, node: Node, delivered: bool, media: Mapping[str, int], now: float) -> None:
        """`media` has the size of each file that came with the turn."""
        with self._db as db:
            row = (rollout.seq, node.record.offset, delivered, msgspec.msgpack.encode(node))
            db.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", row)
            db.execute(
                "UPDATE rollouts SET updated_at = ?, num_turns = num_turns + 1, size = ? WHERE seq = ?",
                (now, node.routing.offset + node.routing.size, rollout.seq),
            )
            if media:
                db.executemany("INSERT OR IGNORE INTO media VALUES (?, ?)", media.items())
                db.executemany("INSERT OR IGNORE INTO media_refs VALUES (?, ?)", ((rollout.seq, key) for key in media))

    def set_delivered(self, rollout: RolloutRow, node: Node, delivered: bool) -> None:
        with self._db as db:
            row = (delivered, rollout.seq, node.record.offset)
            db.execute("UPDATE turns SET delivered = ? WHERE rollout = ? AND offset = ?", row)

    def finish(self, rollout: RolloutRow, reward: float | None, metadata: dict[str, Any], now: float) -> None:
        with self._db as db:
            db.execute(
                "UPDATE rollouts SET finished = 1, reward = ?, metadata = ?, updated_at = ? WHERE seq = ?",
                (reward, _text(metadata), now, rollout.seq),
            )

    def has_media(self, media_hash: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM media WHERE hash = ?", (media_hash,)).fetchall())

    def refers_to(self, rollout: RolloutRow, media_hash: str) -> bool:
        sql = "SELECT 1 FROM media_refs WHERE rollout = ? AND hash = ?"
        return bool(self._db.execute(sql, (rollout.seq, media_hash)).fetchall())

    def own_media(self, rollout: RolloutRow) -> dict[str, int]:
        """The files that no other rollout refers to, with their sizes."""
        sql = """SELECT hash, size FROM media_refs AS own JOIN media USING (hash) WHERE rollout = ?1
            AND NOT EXISTS (SELECT 1 FROM media_refs WHERE hash = own.hash AND rollout != ?1)"""
        return dict(self._db.execute(sql, (rollout.seq,)))

    def delete(self, rollout: RolloutRow, own_media: Iterable[str]) -> int:
        """Returns the size that its file had."""
        with self._db as db:
            size: int = db.execute("SELECT size FROM rollouts WHERE seq = ?", (rollout.seq,)).fetchone()[0]
            db.execute("DELETE FROM rollouts WHERE seq = ?", (rollout.seq,))
            for table in ("options", "turns", "media_refs"):
                db.execute(f"DELETE FROM {table} WHERE rollout = ?", (rollout.seq,))
            db.executemany("DELETE FROM media WHERE hash = ?", ((key,) for key in own_media))
        return size

    def compact_log(self) -> None:
        """Gives the space of SQLite's write-ahead log back to the disk."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def totals(self) -> tuple[int, int]:
        """The number of rollouts, and the bytes of their turns and media."""
        sql = "SELECT count(*), total(size) + (SELECT total(size) FROM media) FROM rollouts"
        count, size = self._db.execute(sql).fetchone()
        return count, int(size)

    def page(self, query: ListQuery) -> RolloutPage:
        is_newest = query.order == "newest"
        wanted = {
            '"group" = ?': query.group,
            "finished = ?": query.finished,
            "seq < ?" if is_newest else "seq > ?": query.after and int(query.after),
        }
        tests = {test: value for test, value in wanted.items() if value is not None}
        where = " AND ".join([*tests, *[_HAS_METADATA] * len(query.metadata)]) or "1"
        sql = f"SELECT seq, {_SUMMARY} FROM rollouts WHERE {where} ORDER BY seq {'DESC' * is_newest} LIMIT ?"
        rows = self._scan(sql, [*tests.values(), *chain(*query.metadata.items()), query.limit + 1])
        following = str(rows[query.limit - 1][0]) if len(rows) > query.limit else None
        return RolloutPage([_summary(row[1:]) for row in rows[: query.limit]], following)

    def idle(self, since: float) -> list[str]:
        return [rollout_id for (rollout_id,) in self._scan("SELECT id FROM rollouts WHERE updated_at < ?", [since])]

    def _scan(self, sql: str, values: list[Any]) -> list[Any]:
        with closing(sqlite3.connect(self._path)) as db:
            return db.execute(sql, values).fetchall()
