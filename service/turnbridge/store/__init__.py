"""Rollouts on disk: an SQLite index, one append-only file for each rollout, and one file for each media item."""

from turnbridge.store.index import RolloutRow
from turnbridge.store.store import Store

__all__ = ["RolloutRow", "Store"]
