"""The files of a data folder. Every method may be called from any thread.

A file whose row is about to be added or removed has a hard link in `pending/`. After a crash, the index decides for
each link there whether its file stays, so start-up never has to scan the whole folder.
"""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3
from msgspec import Struct
from xxhash import xxh3_64

from turnbridge.errors import StartupError
from turnbridge.media import MIME_TYPES, MediaFile
from turnbridge.rollout.records import ARRAYS_MIME
from turnbridge.wire.arrays import Buffer

_RESERVE_BYTES = 2**21
_CHECKSUM_SIZE, _PADDING = 16, bytes(8)
_PIECE = 2**20


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """Checksummed bytes in a rollout's file."""

    offset: int
    size: int
    checksum: bytes

    def start(self, size: int, pieces: Iterable[bytes]) -> "Extent":
        """The extent of its first `size` bytes. `pieces` are its data, and are read to their end."""
        hasher, left = _Checksum(), size
        for piece in pieces:
            hasher.update(memoryview(piece)[:left])
            left = max(left - len(piece), 0)
        return Extent(self.offset, size, hasher.digest())


class _Checksum:
    """16 bytes: XXH3's 64 bits and then zeros. Format 1 has BLAKE3 there, so give it the checksum that is to be met."""

    def __init__(self, expected: bytes = _PADDING) -> None:
        self._hasher = xxh3_64() if expected.endswith(_PADDING) else blake3()
        self.update = self._hasher.update

    def digest(self) -> bytes:
        return (self._hasher.digest() + _PADDING)[:_CHECKSUM_SIZE]

    def of(self, data: Buffer) -> bytes:
        self.update(data)
        return self.digest()


def _write_pieces(descriptor: int, offset: int, pieces: Iterable[Buffer]) -> Extent:
    hasher, end = _Checksum(), offset
    for piece in pieces:
        _write_whole(descriptor, [piece], end)
        hasher.update(piece)
        end += len(piece)
    return Extent(offset, end - offset, hasher.digest())


def _write_whole(descriptor: int, parts: Sequence[Buffer], offset: int) -> None:
    if os.pwritev(descriptor, parts, offset) < sum(map(len, parts)):
        raise OSError(errno.ENOSPC, "short write")


def unlink_all(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


class Files:
    """Locks the folder until it is closed or the process ends, however it ends."""

    def __init__(self, folder: Path, *, fsync: bool) -> None:
        self.folder = folder
        self.fsync = fsync
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = (folder / "lock").open("ab", buffering=0)
        self._num_reserved = self._lock.tell()
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise StartupError(f"{folder} is in use by another turnbridge. Give each its own --data-dir.") from None
        for name in ("rollouts", "media", "pending"):
            (folder / name).mkdir(mode=0o700, exist_ok=True)

    def close(self) -> None:
        self._lock.close()

    def reserve_space(self) -> None:
        """Keeps 2 MiB in the lock file. Deleting is how a full disk is mended, and it has to write to the index."""
        if (missing := _RESERVE_BYTES - self._num_reserved) > 0:
            with suppress(OSError):
                self._num_reserved += self._lock.write(secrets.token_bytes(missing))  # a disk may compress zeros

    def release_space(self) -> None:
        self._num_reserved = self._lock.truncate(0)

    def path(self, kind: str, name: str) -> Path:
        return self.folder.joinpath(kind, name)

    def stamp(self, kind: str, name: str) -> tuple[int, int]:
        """Changes whenever the file does."""
        try:
            status = os.stat(f"{self.folder}/{kind}/{name}")  # noqa: PTH116 (Path takes three times as long)
        except FileNotFoundError:
            return 0, 0
        return status.st_size, status.st_mtime_ns

    def free_bytes(self) -> int:
        disk = os.statvfs(self.folder)
        return disk.f_bavail * disk.f_frsize

    def append(self, rollout_id: str, offset: int, record: bytes, routing: Iterable[Buffer]) -> tuple[Extent, Extent]:
        """Writes at `offset`, over whatever a crash or a refusal left there."""
        with self._opened(f"{self.folder}/rollouts/{rollout_id}", fsync=self.fsync) as descriptor:
            extents = (
                _write_pieces(descriptor, offset, [record]),
                _write_pieces(descriptor, offset + len(record), routing),
            )
        if offset == 0:
            self.sync("rollouts")
        return extents

    def spool_path(self, rollout_id: str) -> Path:
        """For bytes that a turn under way has no memory for. The next start removes what a crash leaves of them."""
        return self._pending("rollouts", rollout_id)

    def spool(self, path: Path, data: Buffer) -> Extent:
        with self._opened(path, fsync=False) as descriptor:
            return _write_pieces(descriptor, 0, [data])

    @contextmanager
    def _opened(self, path: str | Path, *, fsync: bool) -> Iterator[int]:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            yield descriptor
            if fsync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def truncate(self, rollout_id: str, size: int) -> None:
        path = self.path("rollouts", rollout_id)
        with suppress(FileNotFoundError):
            os.truncate(path, size) if size else path.unlink()

    def read(self, rollout_id: str, extents: Iterable[Extent]) -> Iterator[bytes | None]:
        """None stands for bytes that are damaged or missing."""
        try:
            file = self.path("rollouts", rollout_id).open("rb", buffering=0)
        except FileNotFoundError:
            yield from (None for _ in extents)
            return
        with file:
            for extent in extents:
                data = os.pread(file.fileno(), extent.size, extent.offset)
                yield data if _Checksum(extent.checksum).of(data) == extent.checksum else None

    def stream(self, path: Path, extents: Iterable[Extent]) -> Iterator[bytes | None]:
        """The extents' bytes, 1 MiB at a time. None follows the pieces of one that is damaged or missing."""
        try:
            file = path.open("rb", buffering=0)
        except FileNotFoundError:
            yield None
            return
        with file:
            for extent in extents:
                hasher, end = _Checksum(extent.checksum), extent.offset + extent.size
                for at in range(extent.offset, end, _PIECE):
                    hasher.update(piece := os.pread(file.fileno(), min(end - at, _PIECE), at))
                    yield piece
                if hasher.digest() != extent.checksum:
                    yield None

    def stage_media(self, media: MediaFile) -> Path:
        """A media file holds its MIME type, a newline, a checksum of the data, and the data."""
        staged = self._pending("media", media.hash)
        try:
            with self._opened(staged, fsync=self.fsync) as descriptor:
                _write_whole(descriptor, (media.mime.encode(), b"\n", _Checksum().of(media.data), media.data), 0)
        except OSError:
            staged.unlink(missing_ok=True)
            raise
        return staged

    def read_media(self, media_hash: str) -> MediaFile | None:
        """None if the file is damaged or missing."""
        try:
            with self.path("media", media_hash).open("rb") as file:
                mime, checksum, data = file.readline(64).rstrip(), file.read(_CHECKSUM_SIZE), file.read()
        except FileNotFoundError:
            return None
        is_intact = _Checksum(checksum).of(data) == checksum and mime.decode(errors="replace") in (
            ARRAYS_MIME,
            *MIME_TYPES,
        )
        return MediaFile(media_hash, mime.decode(), data) if is_intact else None

    def publish_media(self, staged: Path, media_hash: str) -> None:
        """Replaces any file of that name, which is damaged or was left by a power cut. Readers see one or the other."""
        try:
            self.path("media", media_hash).hardlink_to(staged)
        except FileExistsError:
            link = self._pending("media", media_hash)
            link.hardlink_to(staged)
            link.replace(self.path("media", media_hash))

    def mark_for_removal(self, kind: str, name: str) -> Path:
        """For a file whose row is about to go. Its space is freed when the returned link is removed too."""
        link = self._pending(kind, name)
        with suppress(FileNotFoundError):
            link.hardlink_to(self.path(kind, name))
        return link

    def pending(self) -> Iterator[tuple[Path, str, str]]:
        """Each link with the kind and name of its file."""
        for link in list(self.folder.joinpath("pending").glob("*.*.*")):
            kind, name, _ = link.name.split(".", 2)
            yield link, kind, name

    def sync(self, kind: str) -> None:
        if self.fsync:
            descriptor = os.open(self.folder / kind, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _pending(self, kind: str, name: str) -> Path:
        return self.path("pending", f"{kind}.{name}.{secrets.token_hex(6)}")
