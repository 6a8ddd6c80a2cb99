"""Open a data folder: lock it, and check that it was written in this format for this model."""

import fcntl
import secrets
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import IO

from turnbridge.errors import StartupError

FORMAT_VERSION = 1
DATABASE = "index.sqlite3"
_RESERVE_BYTES = 2**21

_SCHEMA = """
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


def lock_folder(folder: Path) -> IO[bytes]:
    """The lock lasts until the file is closed or the process ends, however it ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = (folder / "lock").open("ab", buffering=0)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise StartupError(f"{folder} is in use by another turnbridge. Give each its own --data-dir.") from None
    return lock


class Reserve:
    """Disk space kept in the lock file. Deleting is how a full disk is mended, and it has to write to the index."""

    def __init__(self, lock: IO[bytes]) -> None:
        self._lock = lock
        self._size = lock.tell()

    def restore(self) -> None:
        if self._size < _RESERVE_BYTES:
            with suppress(OSError):
                self._size += self._lock.write(secrets.token_bytes(_RESERVE_BYTES - self._size))  # zeros compress

    def release(self) -> None:
        self._size = self._lock.truncate(0)


def prepare_database(db: sqlite3.Connection, folder: Path, fingerprint: dict[str, str]) -> str:
    """Returns the folder's secret, from which rollout keys are derived."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version not in (0, FORMAT_VERSION):
        raise StartupError(f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}.")
    db.execute("PRAGMA journal_mode = WAL")
    if version == 0:
        with db:
            db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION};")
            db.executemany("INSERT INTO meta VALUES (?, ?)", (fingerprint | {"secret": secrets.token_hex()}).items())
    meta: dict[str, str] = dict(db.execute("SELECT key, value FROM meta"))
    if differing := [key for key, value in fingerprint.items() if meta.get(key) != value]:
        raise StartupError(
            f"{folder} was written for another {' and '.join(differing)}, so its tokens cannot be continued. "
            "Use another --data-dir, or serve the model that wrote it."
        )
    return meta["secret"]
