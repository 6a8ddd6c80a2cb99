"""The files of a data folder. Every method may be called from any thread.

A file whose row is about to be added or removed has a hard link in `pending/`. After a crash, the index decides for
each link there whether its file stays, so start-up never has to scan the whole folder.
"""

import errno
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from blake3 import blake3

from turnbridge.errors import BridgeError, RolloutNotFound
from turnbridge.media.files import MediaFile
from turnbridge.rollout.tree import Extent

Buffer = bytes | memoryview


def _checksum(data: Buffer) -> bytes:
    return blake3(data).digest(16)


@contextmanager
def _still_there() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise RolloutNotFound("The rollout's files have been deleted.") from error


class Files:
    def __init__(self, folder: Path, *, fsync: bool) -> None:
        self._folder = folder
        self._fsync = fsync
        for name in ("rollouts", "media", "pending"):
            (folder / name).mkdir(mode=0o700, exist_ok=True)

    def path(self, kind: str, name: str) -> Path:
        return self._folder.joinpath(kind, name)

    def append(self, rollout_id: str, offset: int, parts: Sequence[Buffer]) -> list[Extent]:
        """Writes at `offset`, over whatever a crash or a refusal left there."""
        self._write(f"{self._folder}/rollouts/{rollout_id}", offset, parts)
        if offset == 0:
            self.sync("rollouts")
        offsets = accumulate(map(len, parts), initial=offset)
        return [Extent(at, len(part), _checksum(part)) for at, part in zip(offsets, parts, strict=False)]

    def _write(self, path: str | Path, offset: int, parts: Sequence[Buffer]) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if os.pwritev(descriptor, parts, offset) < sum(map(len, parts)):
                raise OSError(errno.ENOSPC, "short write", path)
            if self._fsync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def truncate(self, rollout_id: str, size: int) -> None:
        path = self.path("rollouts", rollout_id)
        with suppress(FileNotFoundError):
            os.truncate(path, size) if size else path.unlink()

    def read(self, rollout_id: str, extents: Sequence[Extent]) -> list[bytes]:
        with _still_there(), self.path("rollouts", rollout_id).open("rb", buffering=0) as file:
            parts = [os.pread(file.fileno(), extent.size, extent.offset) for extent in extents]
        if any(_checksum(part) != extent.checksum for part, extent in zip(parts, extents, strict=True)):
            raise BridgeError(f"The stored turns of rollout {rollout_id} are damaged. Delete it.")
        return parts

    def stage_media(self, media: MediaFile) -> Path:
        """A media file holds its MIME type, a newline, a checksum of the data, and the data."""
        staged = self._pending("media", media.hash)
        try:
            self._write(staged, 0, (media.mime.encode(), b"\n", _checksum(media.data), media.data))
        except OSError:
            staged.unlink(missing_ok=True)
            raise
        return staged

    def read_media(self, media_hash: str) -> MediaFile:
        with _still_there(), self.path("media", media_hash).open("rb") as file:
            mime, checksum, data = file.readline(64).rstrip(), file.read(16), file.read()
        if _checksum(data) != checksum:
            raise BridgeError(f"The stored media file {media_hash} is damaged. Delete the rollouts that hold it.")
        return MediaFile(media_hash, mime.decode(), data)

    def publish_media(self, staged: Path, media_hash: str) -> None:
        final = self.path("media", media_hash)
        final.unlink(missing_ok=True)  # it has no row, so a power cut left it
        final.hardlink_to(staged)

    def doom(self, kind: str, name: str) -> Path:
        """Marks a file whose row is about to go. Its space is freed when the returned link is removed too."""
        link = self._pending(kind, name)
        with suppress(FileNotFoundError):
            link.hardlink_to(self.path(kind, name))
        return link

    def pending(self) -> Iterator[tuple[Path, str, str]]:
        """Each link with the kind and name of its file."""
        for link in list(self._folder.joinpath("pending").glob("*.*.*")):
            kind, name, _ = link.name.split(".", 2)
            yield link, kind, name

    def sync(self, kind: str) -> None:
        if self._fsync:
            descriptor = os.open(self._folder / kind, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _pending(self, kind: str, name: str) -> Path:
        return self.path("pending", f"{kind}.{name}.{secrets.token_hex(6)}")
