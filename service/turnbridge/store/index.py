"""The SQLite index. A thing exists exactly when it has a row here."""

import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from turnbridge.errors import StorageFull
from turnbridge.rollout.records import ModelIdentity
from turnbridge.rollout.tree import Node
from turnbridge.store.files import Extent
from turnbridge.store.schema import prepare_database
from turnbridge.wire.rollouts import ListQuery, RolloutOptions, RolloutPage, RolloutSummary

_SUMMARY = 'id, created_at, updated_at, finished, reward, "group", metadata, num_turns'


class RolloutRow(Struct, frozen=True):
    seq: int
    id: str
    options: RolloutOptions
    """Without `metadata`, which can change."""
    options_size: int
    seed_index: int
    """How many rollouts with its group and seed came before it."""
    model: ModelIdentity


class StoredNode(Node, kw_only=True):
    """A node, and where its turn is in the rollout's file."""

    record: Extent
    routing: Extent


_decode_node = msgspec.msgpack.Decoder(StoredNode).decode


@contextmanager
def writing() -> Iterator[None]:
    """Turns a full disk into the contract's error."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = error.errno if isinstance(error, OSError) else error.sqlite_errorname
        if cause not in (errno.ENOSPC, errno.EDQUOT, "SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            raise
        raise StorageFull("The disk is full. Delete rollouts to go on.") from error


def _summary(row: Iterable[Any]) -> RolloutSummary:
    rollout_id, created_at, updated_at, finished, reward, group, metadata, num_turns = row
    metadata = msgspec.json.decode(metadata)
    return RolloutSummary(rollout_id, created_at, updated_at, bool(finished), reward, group, metadata, num_turns)


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _spellings(wanted: str) -> list[str]:
    """The JSON texts of the metadata values that a filter matches: that very string, or what it means as JSON."""
    values: list[object] = [wanted]
    with suppress(ValueError, RecursionError, OverflowError):
        if not isinstance(value := msgspec.json.decode(wanted), str):
            values.append(value)
        if type(value) in (int, float):
            values += [other for other in (int(value), float(value)) if other == value]
    return list(dict.fromkeys(map(_text, values)))


def _metadata_value(metadata: str, key: str) -> str:
    """As JSON text. SQLite's own JSON functions round large integers, and print floats in their own way."""
    return bytes(msgspec.json.decode(metadata, type=dict[str, msgspec.Raw]).get(key, b"")).decode()


def _conditions(query: ListQuery) -> Iterator[tuple[str, list[Any]]]:
    """Each SQL condition with its values."""
    plain = {
        '"group" = ?': query.group,
        "finished = ?": query.finished,
        "seq < ?" if query.order == "newest" else "seq > ?": query.after and int(query.after),
    }
    yield from ((test, [value]) for test, value in plain.items() if value is not None)
    for key, wanted in query.metadata.items():
        spellings = _spellings(wanted)
        # The search in the text rules out most rows before Python is called for them.
        either = " OR ".join(["instr(metadata, ?) AND metadata_value(metadata, ?) = ?"] * len(spellings))
        yield f"({either})", [value for text in spellings for value in (f"{_text(key)}:{text}", key, text)]


class Index:
    """Each writing method is one transaction. Only `page` and `idle` may be called from other threads."""

    def __init__(self, folder: Path, model: ModelIdentity, *, fsync: bool) -> None:
        self._path = folder / "index.sqlite3"
        self._path.touch(0o600)
        self._db = sqlite3.connect(self._path)
        self.close = self._db.close
        try:
            prepare_database(self._db, folder)
            rows = self._db.execute("SELECT id, json FROM models")
            self._models = {id: msgspec.json.decode(json, type=ModelIdentity) for id, json in rows}
            self._model_id = self._register(model)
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
                db.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (id, _text(model)))
            self._models[id] = model
        return id

    def read_meta(self, key: str) -> str | None:
        return next((value for (value,) in self._db.execute("SELECT value FROM meta WHERE key = ?", (key,))), None)

    def write_meta(self, key: str, value: str) -> None:
        with writing(), self._db as db:
            db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))

    def create(self, rollout_id: str, options: RolloutOptions, seed_index: int, now: float) -> None:
        with writing(), self._db as db:
            seq = db.execute(
                'INSERT INTO rollouts (id, created_at, updated_at, "group", metadata, seed_index, model) '
                "VALUES (?, ?, ?, ?, ?, ?, ?)",
                (rollout_id, now, now, options.group, _text(options.metadata or {}), seed_index, self._model_id),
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

    def summary(self, rollout: RolloutRow) -> RolloutSummary:
        return _summary(self._db.execute(f"SELECT {_SUMMARY} FROM rollouts WHERE seq = ?", (rollout.seq,)).fetchone())

    def nodes(self, rollout: RolloutRow) -> list[StoredNode]:
        rows = self._db.execute("SELECT node, delivered FROM turns WHERE rollout = ? ORDER BY offset", (rollout.seq,))
        return [msgspec.structs.replace(_decode_node(node), delivered=bool(delivered)) for node, delivered in rows]

    def add_turn(self, rollout: RolloutRow, node: StoredNode, media: Mapping[str, int], now: float) -> None:
        """`media` has the size of each file that came with the turn."""
        with self._db as db:
            row = (rollout.seq, node.record.offset, node.delivered, msgspec.msgpack.encode(node))
            db.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", row)
            db.execute(
                "UPDATE rollouts SET updated_at = ?, num_turns = num_turns + 1, size = ? WHERE seq = ?",
                (now, node.routing.offset + node.routing.size, rollout.seq),
            )
            if media:
                db.executemany("INSERT OR IGNORE INTO media VALUES (?, ?)", media.items())
                db.executemany("INSERT OR IGNORE INTO media_refs VALUES (?, ?)", ((rollout.seq, key) for key in media))

    def update_turn(self, rollout: RolloutRow, node: StoredNode) -> None:
        with writing(), self._db as db:
            row = (node.delivered, msgspec.msgpack.encode(node), rollout.seq, node.record.offset)
            db.execute("UPDATE turns SET delivered = ?, node = ? WHERE rollout = ? AND offset = ?", row)

    def finish(self, rollout: RolloutRow, reward: float | None, metadata: dict[str, Any], now: float) -> None:
        with writing(), self._db as db:
            db.execute(
                "UPDATE rollouts SET finished = 1, reward = ?, metadata = ?, updated_at = ? WHERE seq = ?",
                (reward, _text(metadata), now, rollout.seq),
            )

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
            for table in ("options", "turns", "media_refs"):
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

    def page(self, query: ListQuery) -> RolloutPage:
        conditions = list(_conditions(query))
        where, order = " AND ".join(test for test, _ in conditions) or "1", "DESC" * (query.order == "newest")
        sql = f"SELECT seq, {_SUMMARY} FROM rollouts WHERE {where} ORDER BY seq {order} LIMIT ?"
        rows = self._scan(sql, [*(value for _, values in conditions for value in values), query.limit + 1])
        following = str(rows[query.limit - 1][0]) if len(rows) > query.limit else None
        return RolloutPage([_summary(row[1:]) for row in rows[: query.limit]], following)

    def idle(self, since: float) -> list[str]:
        return [rollout_id for (rollout_id,) in self._scan("SELECT id FROM rollouts WHERE updated_at < ?", [since])]

    def _scan(self, sql: str, values: list[Any]) -> list[Any]:
        with closing(sqlite3.connect(self._path)) as db:
            db.create_function("metadata_value", 2, _metadata_value, deterministic=True)
            return db.execute(sql, values).fetchall()
