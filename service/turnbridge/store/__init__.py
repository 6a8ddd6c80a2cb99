"""Rollouts on disk: an SQLite index, one append-only file for each rollout, and one file for each media item.

The rest of the service uses only the names below. No other code knows a table, a file or an offset.
"""

from turnbridge.store.rollout import Rollout
from turnbridge.store.store import Store
from turnbridge.store.turn_file import SharedRows

__all__ = ["Rollout", "SharedRows", "Store"]
