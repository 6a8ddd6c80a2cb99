"""The index's tables, and how a folder of an earlier format version is brought up to date."""

import secrets
import sqlite3
from contextlib import suppress

import msgspec

from turnbridge.errors import StartupError
from turnbridge.store.files import Files
from turnbridge.store.keys import hint_of, proof_of
from turnbridge.store.turns import SET_TOTALS, Totals, decode_node, decode_record

FORMAT_VERSION = 2

_FORMAT_1 = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE rollouts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, created_at REAL NOT NULL, updated_at REAL NOT NULL,
    finished INTEGER NOT NULL DEFAULT 0, reward REAL, "group" TEXT, metadata TEXT NOT NULL,
    num_turns INTEGER NOT NULL DEFAULT 0, size INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX rollouts_by_group ON rollouts ("group") WHERE "group" IS NOT NULL;
CREATE TABLE options (rollout INTEGER PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE turns (
    rollout INTEGER NOT NULL, offset INTEGER NOT NULL, delivered INTEGER NOT NULL, node BLOB NOT NULL,
    PRIMARY KEY (rollout, offset)
) WITHOUT ROWID;
CREATE TABLE media (hash TEXT PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE media_refs (rollout INTEGER NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (rollout, hash)) WITHOUT ROWID;
CREATE INDEX media_refs_by_hash ON media_refs (hash);
"""
_FORMAT_2 = """
ALTER TABLE rollouts ADD COLUMN seed_index INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN model INTEGER NOT NULL DEFAULT 1;
CREATE TABLE models (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO models SELECT 1, json_group_object(key, value) FROM meta WHERE key IN ('tokenizer', 'template')
    GROUP BY key IS NULL;
DELETE FROM meta WHERE key IN ('tokenizer', 'template');

ALTER TABLE rollouts ADD COLUMN group_size INTEGER;
ALTER TABLE rollouts ADD COLUMN failed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN finished_at REAL;
ALTER TABLE rollouts ADD COLUMN finish_order INTEGER;
ALTER TABLE rollouts ADD COLUMN media_size INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN num_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN num_sampled INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN num_cut INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN num_forks INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN num_bad_calls INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN weight_versions TEXT NOT NULL DEFAULT '[]';
ALTER TABLE rollouts ADD COLUMN oldest_version INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rollouts ADD COLUMN key_hint TEXT;
CREATE TABLE turn_rewards (
    rollout INTEGER NOT NULL, turn TEXT NOT NULL, reward REAL NOT NULL, PRIMARY KEY (rollout, turn)
) WITHOUT ROWID;

-- No index has a column that a turn changes, so a turn still writes one row of this table and no more.
CREATE INDEX rollouts_by_finish ON rollouts (finish_order) WHERE finish_order IS NOT NULL;
CREATE INDEX rollouts_by_reward ON rollouts (coalesce(reward, 9e999));
CREATE INDEX rollouts_by_reward_desc ON rollouts (coalesce(-reward, 9e999));
CREATE INDEX rollouts_by_key_hint ON rollouts (key_hint) WHERE key_hint IS NOT NULL;

UPDATE rollouts SET media_size = (SELECT total(media.size) FROM media_refs JOIN media USING (hash) WHERE rollout = seq);
"""


def prepare_database(db: sqlite3.Connection, files: Files) -> None:
    """A new folder takes the same steps as an old one. They are one transaction, so a crash undoes them all."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not 0 <= version <= FORMAT_VERSION:
        raise StartupError(
            f"{files.folder} has format version {version}, and this release reads up to {FORMAT_VERSION}."
        )
    db.execute("PRAGMA journal_mode = WAL")
    if version < FORMAT_VERSION:
        with db:
            db.executescript("".join(["BEGIN;", *(_FORMAT_1, _FORMAT_2)[version:]]))
            db.execute("INSERT OR IGNORE INTO meta VALUES ('secret', ?)", (secrets.token_hex(),))
            if version == 1:
                _fill_in_format_2(db, files)
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _fill_in_format_2(db: sqlite3.Connection, files: Files) -> None:
    """Format 1 kept no time of finishing, so a finished rollout's last change stands for it."""
    secret = bytes.fromhex(db.execute("SELECT value FROM meta WHERE key = 'secret'").fetchone()[0])
    rollouts = db.execute("SELECT seq, id FROM rollouts ORDER BY updated_at, seq").fetchall()
    for order, (seq, rollout_id) in enumerate(rollouts, start=1):
        nodes = [node for (node,) in db.execute("SELECT node FROM turns WHERE rollout = ? ORDER BY offset", (seq,))]
        totals, hint = _count_turns(files, rollout_id, nodes), hint_of(proof_of(rollout_id, secret))
        db.execute(f"UPDATE rollouts SET {SET_TOTALS}, key_hint = ? WHERE seq = ?", (*totals.row(), hint, seq))
        sql = "UPDATE rollouts SET finished_at = updated_at, finish_order = ? WHERE seq = ? AND finished"
        db.execute(sql, (order, seq))


def _count_turns(files: Files, rollout_id: str, nodes: list[bytes]) -> Totals:
    """What is damaged is not counted. It must not keep the rest of the folder from opening."""
    totals = Totals()
    with suppress(OSError, msgspec.DecodeError):
        for data in files.read(rollout_id, (decode_node(node).record for node in nodes)):
            if data is not None:
                totals = totals.plus(decode_record(data))
    return totals
