"""A data folder: creating and listing its rollouts, and keeping the recent ones in memory."""

import asyncio
import errno
import hmac
import secrets
import sqlite3
import tempfile
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from turnbridge.errors import RolloutNotFound, StartupError, StorageFull
from turnbridge.media import MediaFile
from turnbridge.rollout.records import ModelIdentity
from turnbridge.settings import Settings
from turnbridge.store.files import Files
from turnbridge.store.index import Index
from turnbridge.store.keys import hint_of, proof_of, read_key, write_key
from turnbridge.store.rollout import Folder, Rollout
from turnbridge.wire.overview import Overview, OverviewQuery
from turnbridge.wire.rollouts import Filters, ListQuery, RolloutOptions, RolloutPage

_IDLE_SECONDS = 60
"""After this long unused, a rollout has probably ended, and reading it again costs little beside the wait."""
_MAX_GROUPS = 65536
_WRITE_CHECK_SECONDS = 1


class Store:
    def __init__(self, settings: Settings, model: ModelIdentity) -> None:
        self.cached_bytes = 0
        self._settings = settings
        self._writable_until = 0.0
        self._in_use: dict[str, Rollout] = {}
        self._num_users: Counter[str] = Counter()
        self._idle: OrderedDict[str, tuple[Rollout, float]] = OrderedDict()
        """With the time of last use, least recent first. Only these can be dropped from memory."""
        self._weights: dict[str, int] = {}
        self._seed_indexes: OrderedDict[tuple[str, int | None], int] = OrderedDict()
        path = settings.data_dir.expanduser().resolve()
        try:
            with ExitStack() as stack:
                self._files = stack.enter_context(closing(Files(path, fsync=settings.fsync)))
                self._index = stack.enter_context(closing(Index(self._files, model, fsync=settings.fsync)))
                self._recover()
                self._folder = Folder(self._index, self._files, settings, model, *self._index.totals())
                self._secret = bytes.fromhex(self._index.read_meta("secret") or "")
                self.close: Callable[[], None] = stack.pop_all().close
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot open the data folder {path}: {error}") from error

    def _recover(self) -> None:
        for link, kind, name in self._files.pending():
            if not (self._index.has_media(name) if kind == "media" else self._index.find(name)):
                self._files.path(kind, name).unlink(missing_ok=True)
            link.unlink()

    def totals(self) -> tuple[int, int]:
        """The number of rollouts, and the bytes of their turns and media."""
        return self._folder.num_rollouts, self._folder.num_bytes

    def free_bytes(self) -> int:
        return self._files.free_bytes()

    def require_writable(self) -> None:
        """Tries a write, at most once a second. A disk that failed into read-only need not say so in its flags."""
        if time.monotonic() < self._writable_until:
            return
        try:
            with tempfile.TemporaryFile(dir=self._files.folder / "rollouts", buffering=0) as probe:
                probe.write(b"?")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE):  # those say nothing of the disk's health
                raise StorageFull(f"The data folder cannot be written: {error.strerror}.") from error
        self._writable_until = time.monotonic() + _WRITE_CHECK_SECONDS

    def require_space(self, *, for_rollout: bool = False) -> None:
        """New rollouts are refused first, so that those under way can end."""
        self.require_writable()
        needed = self._settings.min_free_bytes * (2 if for_rollout else 1)
        if (free := self.free_bytes()) < needed:
            what = "new rollouts" if for_rollout else "turns"
            raise StorageFull(f"The disk has {free} bytes free, and {what} need {needed} (min_free_bytes).")

    def key_of(self, rollout_id: str) -> str:
        proof = proof_of(rollout_id, self._secret)
        is_from_format_1 = self._index.find_by_key_hint(hint_of(proof)) == rollout_id
        return write_key(None if is_from_format_1 else rollout_id, proof)

    def rollout_of(self, key: str, expected: str | None = None) -> str | None:
        """The id of the rollout that this key opens, if any. `expected` is for a key that has no id in it."""
        if (parts := read_key(key)) is None:
            return None
        rollout_id = parts[0] or expected or self._index.find_by_key_hint(hint_of(parts[1]))
        return rollout_id if rollout_id and hmac.compare_digest(parts[1], proof_of(rollout_id, self._secret)) else None

    def load_state(self, name: str) -> bytes | None:
        """JSON that another part of the service has saved, to have it after a restart."""
        text = self._index.read_meta(f"state.{name}")
        return text.encode() if text else None

    def save_state(self, name: str, json: bytes) -> None:
        self._index.write_meta(f"state.{name}", json.decode())

    def create(self, options: RolloutOptions) -> str:
        self.require_space(for_rollout=True)
        self._files.reserve_space()
        rollout_id = f"{self._settings.replica}_{secrets.token_hex(12)}"
        seed_index = 0
        if options.group is not None:
            key = options.group, options.sampling.seed if options.sampling else None
            # The count is also kept in memory, for workers that delete each rollout before the next is created.
            seed_index = self._seed_indexes.pop(key, 0) or self._index.next_seed_index(*key)
            self._seed_indexes[key] = seed_index + 1
            if len(self._seed_indexes) > _MAX_GROUPS:
                self._seed_indexes.popitem(last=False)
        self._index.create(rollout_id, options, seed_index, time.time())
        self._folder.num_rollouts += 1
        return rollout_id

    async def page(self, query: ListQuery) -> RolloutPage:
        return await asyncio.to_thread(self._index.listing.page, query)

    async def overview(self, query: OverviewQuery) -> Overview:
        return await self._index.listing.overview(query)

    async def matching(self, filters: Filters) -> list[str]:
        """The ids, oldest first."""
        return await asyncio.to_thread(self._index.listing.ids, filters)

    @contextmanager
    def watch_finishes(self) -> Iterator[asyncio.Event]:
        """The event is set whenever a rollout is finished."""
        self._folder.finish_waiters.add(event := asyncio.Event())
        try:
            yield event
        finally:
            self._folder.finish_waiters.remove(event)

    def read_media(self, media_hash: str) -> MediaFile | None:
        """None if it is gone or damaged. Any thread may call this."""
        return self._files.read_media(media_hash)

    async def unchanged_since(self, cutoff: float) -> list[str]:
        return await asyncio.to_thread(self._index.listing.idle, cutoff)

    def is_in_use(self, rollout_id: str) -> bool:
        return rollout_id in self._in_use

    @contextmanager
    def open(self, rollout_id: str, *, keep: bool = True) -> Iterator[Rollout]:
        """Everyone who has a rollout open has the same object.

        Without `keep`, one that has to be read is not kept in memory, so that bulk work does not push live ones out.
        """
        keep = keep or rollout_id in self._idle or rollout_id in self._in_use
        idle = self._idle.pop(rollout_id, None)
        rollout = idle[0] if idle else self._in_use.get(rollout_id) or self._load(rollout_id)
        rollout.require_exists()
        self._in_use[rollout_id] = rollout
        self._num_users[rollout_id] += 1
        try:
            yield rollout
        finally:
            self._release(rollout, keep=keep)

    def _load(self, rollout_id: str) -> Rollout:
        row = self._index.find(rollout_id) if rollout_id.isascii() else None
        if row is None:
            raise RolloutNotFound(f"There is no rollout {rollout_id[:100]!r}.")
        return Rollout(row, self._folder)

    def _release(self, rollout: Rollout, *, keep: bool) -> None:
        now = time.monotonic()
        self.cached_bytes -= self._weights.pop(rollout.id, 0)
        self._num_users[rollout.id] -= 1
        if not self._num_users[rollout.id]:
            del self._in_use[rollout.id], self._num_users[rollout.id]
            if rollout.is_deleted or not keep:
                return
            self._idle[rollout.id] = rollout, now
        self._weights[rollout.id] = weight = rollout.weight
        self.cached_bytes += weight
        while self._idle and (
            self.cached_bytes > self._settings.cache_bytes or next(iter(self._idle.values()))[1] < now - _IDLE_SECONDS
        ):
            self.cached_bytes -= self._weights.pop(self._idle.popitem(last=False)[0])
