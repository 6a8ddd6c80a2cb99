"""The index's tables, and how a folder of an earlier format version is brought up to date."""

import secrets
import sqlite3
from pathlib import Path

from turnbridge.errors import StartupError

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
"""


def prepare_database(db: sqlite3.Connection, folder: Path) -> None:
    """A new folder takes the same steps as an old one. They are one transaction, so a crash undoes them all."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not 0 <= version <= FORMAT_VERSION:
        raise StartupError(f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}.")
    db.execute("PRAGMA journal_mode = WAL")
    if version < FORMAT_VERSION:
        with db:
            db.executescript("".join(["BEGIN;", *(_FORMAT_1, _FORMAT_2)[version:]]))
            db.execute("INSERT OR IGNORE INTO meta VALUES ('secret', ?)", (secrets.token_hex(),))
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
