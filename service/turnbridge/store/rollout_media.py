"""The media files that one rollout refers to: adding them with a turn, noticing damage, and mending it.

A file is stored once, under its hash, for all the rollouts that have it.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from turnbridge.concurrency import offload
from turnbridge.logs import fields
from turnbridge.media import MediaFile
from turnbridge.store.files import Files, unlink_all
from turnbridge.store.index import Index, writing

log = logging.getLogger(__name__)


class IncomingMedia:
    """A turn's files on their way into the store: `stage` them in any thread, `publish` them, then index the turn."""

    def __init__(self, media: Sequence[MediaFile], held: set[str], index: Index, files: Files) -> None:
        self.media = media
        self.sizes = {file.hash: len(file.data) for file in media if file.hash not in held}
        """Of those that are new to the rollout."""
        self.staged: dict[str, Path] = {}
        self._index, self._files = index, files
        self._new = self._not_stored()
        self._published: list[Path] = []

    @property
    def num_bytes(self) -> int:
        """Of those that are new to the store."""
        return sum(len(file.data) for file in self._new)

    def _not_stored(self) -> list[MediaFile]:
        return [file for file in self.media if not self._index.has_media(file.hash)]

    def stage(self) -> None:
        for file in self._new:
            if file.hash not in self.staged:
                self.staged[file.hash] = self._files.stage_media(file)

    def publish(self) -> None:
        self._new = self._not_stored()  # other rollouts may have stored or deleted the same files meanwhile
        self.stage()
        for file in self._new:
            self._files.publish_media(self.staged[file.hash], file.hash)
            self._published.append(self._files.path("media", file.hash))
        if self._new:
            self._files.sync("media")

    def undo(self) -> None:
        unlink_all([*self._published, *self.staged.values()])


class RolloutMedia:
    """Only `read` and `size` may be called from other threads than the event loop's."""

    def __init__(self, hashes: Iterable[str], index: Index, files: Files) -> None:
        self.hashes = set(hashes)
        self._index, self._files = index, files
        self._stamps: dict[str, tuple[int, int]] = {}
        """Those of the files that requests have brought, from when each was last known to be intact."""
        self._saw_damage = False

    def read(self, media_hash: str) -> MediaFile | None:
        """None if the file is damaged or missing."""
        if (file := self._files.read_media(media_hash)) is None:
            self._stamps, self._saw_damage = {}, True
        return file

    def size(self, media_hash: str) -> int:
        return self._files.stamp("media", media_hash)[0]

    def have_changed(self) -> bool:
        """Whether a file was changed or found damaged since the last call. If so, none counts as intact any more."""
        stamp = self._files.stamp
        if changed := self._saw_damage or any(known != stamp("media", key) for key, known in self._stamps.items()):
            self._stamps, self._saw_damage = {}, False
        return changed

    def is_intact(self, media_hash: str) -> bool:
        """Whether a turn of this rollout has the file, and it was intact at the last `have_changed`."""
        return media_hash in self._stamps and media_hash in self.hashes

    def incoming(self, media: Sequence[MediaFile]) -> IncomingMedia:
        return IncomingMedia(media, self.hashes, self._index, self._files)

    def add(self, incoming: IncomingMedia) -> None:
        """Call it once the index has their turn."""
        unlink_all(incoming.staged.values())
        self.hashes.update(incoming.sizes)
        self._note_intact(incoming.media)

    async def mend(self, sent: Iterable[MediaFile]) -> None:
        """Good bytes replace a stored file that is damaged, for every rollout that holds it."""
        stored = [file for file in sent if self._index.has_media(file.hash)]
        for file in await offload(sum(len(file.data) for file in stored), self._damaged_among, stored):
            if self._index.has_media(file.hash):  # its last rollout may have been deleted meanwhile
                with writing():
                    staged = self._files.stage_media(file)
                    self._files.publish_media(staged, file.hash)
                    staged.unlink()
                log.warning("media file mended", extra=fields(hash=file.hash))
        self._note_intact(stored)

    def _damaged_among(self, files: list[MediaFile]) -> list[MediaFile]:
        return [file for file in files if self._files.read_media(file.hash) != file]

    def _note_intact(self, files: Iterable[MediaFile]) -> None:
        self._stamps.update((file.hash, self._files.stamp("media", file.hash)) for file in files)
