"""Finding rollouts by filters, in an order. Each search has its own connection, so that it can run in a thread."""

import asyncio
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from turnbridge.errors import InvalidRequest
from turnbridge.store.overview import read_overview
from turnbridge.wire.overview import Overview, OverviewQuery
from turnbridge.wire.rollouts import Filters, ListQuery, Order, RolloutPage, RolloutSummary

_COMPUTED = {"group": '"group"', "bytes": "size + media_size"}
SUMMARY_COLUMNS = ", ".join(_COMPUTED.get(name, name) for name in RolloutSummary.__struct_fields__)

# Each order ascends by this value, and then by `seq`. 9e999 is infinity, which puts rollouts with no reward last.
_SORT_KEYS: dict[Order, str] = {
    "reward": "coalesce(reward, 9e999)",
    "reward_desc": "coalesce(-reward, 9e999)",
    "tokens": "num_tokens",
    "tokens_desc": "-num_tokens",
    "sampled": "num_sampled",
    "sampled_desc": "-num_sampled",
    "duration": "coalesce(finished_at, updated_at) - created_at",
    "duration_desc": "created_at - coalesce(finished_at, updated_at)",
}
# These orders need no second value: the column, and whether it ascends.
_UNIQUE_KEYS: dict[Order, tuple[str, bool]] = {
    "oldest": ("seq", True),
    "newest": ("seq", False),
    "finished": ("finish_order", True),
}

Condition = tuple[str, list[Any]]
"""SQL, with its values."""


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def read_summary(row: Sequence[Any]) -> RolloutSummary:
    """From the values of `SUMMARY_COLUMNS`."""
    values = dict(zip(RolloutSummary.__struct_fields__, row, strict=True))
    for name in ("metadata", "weight_versions"):
        values[name] = msgspec.json.decode(values[name])
    for name in ("finished", "failed"):
        values[name] = bool(values[name])
    return RolloutSummary(**values)


def _spellings(wanted: str) -> list[str]:
    """The JSON texts of the metadata values that a filter matches: that very string, or what it means as JSON."""
    values: list[object] = [wanted]
    with suppress(ValueError, RecursionError, OverflowError):
        if not isinstance(value := msgspec.json.decode(wanted), str):
            values.append(value)
        if type(value) in (int, float):
            values += [other for other in (int(value), float(value)) if other == value]
    return list(dict.fromkeys(map(json_text, values)))


def _metadata_value(key: str) -> Condition:
    """SQL for the text `[VALUE,null]`, which is NULL where a rollout lacks the key.

    Given one path, SQLite would round large integers and print floats in its own way. Given two, it copies the text.
    Python is called only for a key that no path can spell, since each call waits for the GIL.
    """
    if key and json_text(key) == f'"{key}"':
        return "iif(json_type(metadata, ?) IS NULL, NULL, json_extract(metadata, ?, '$[0]'))", [f'$."{key}"'] * 2
    return "metadata_value(metadata, ?)", [key]


def _metadata_value_in_python(metadata: str, key: str) -> str | None:
    value = msgspec.json.decode(metadata, type=dict[str, msgspec.Raw]).get(key)
    return None if value is None else f"[{bytes(value).decode()},null]"


def _conditions(filters: Filters) -> Iterator[Condition]:
    plain = {
        '"group" = ?': filters.group,
        "finished = ?": filters.finished,
        "failed = ?": filters.failed,
        "(num_cut > 0) = ?": filters.cut,
        "(num_forks > 0) = ?": filters.forked,
        "(num_bad_calls > 0) = ?": filters.bad_call,
        "reward >= ?": filters.min_reward,
        "reward <= ?": filters.max_reward,
        "num_tokens >= ?": filters.min_tokens,
        "num_tokens <= ?": filters.max_tokens,
        "num_sampled >= ?": filters.min_sampled,
        "num_sampled <= ?": filters.max_sampled,
        "EXISTS (SELECT 1 FROM json_each(weight_versions) WHERE value = ?)": filters.weight_version,
        "oldest_version >= ?": filters.min_version,
    }
    yield from ((test, [value]) for test, value in plain.items() if value is not None)
    if filters.id:
        yield f"id IN ({', '.join('?' * len(filters.id))})", filters.id
    for key, wanted in filters.metadata.items():
        spellings, (found, paths) = _spellings(wanted), _metadata_value(key)
        # The search in the text rules out most rows before their JSON is parsed.
        either = " OR ".join([f"instr(metadata, ?) AND {found} = ?"] * len(spellings))
        values = ((f"{json_text(key)}:{text}", *paths, f"[{text},null]") for text in spellings)
        yield f"({either})", [value for each in values for value in each]


def _all_of(conditions: Sequence[Condition]) -> Condition:
    return " AND ".join(test for test, _ in conditions) or "1", [value for _, each in conditions for value in each]


def _sorting(query: ListQuery) -> tuple[str, str, list[Condition]]:
    """The value to sort by, the whole `ORDER BY`, and the condition that starts the page after its cursor."""
    value, _, seq = (query.after or "").partition("_")
    try:
        if key := _SORT_KEYS.get(query.order):
            after = [(f"({key}, seq) > (?, ?)", [float(value), int(seq)])] if query.after else []
            return key, f"{key}, seq", after
        key, ascends = _UNIQUE_KEYS[query.order]
        if query.after and not query.after.isdecimal():
            raise ValueError(query.after)
        if ascends:
            return key, key, [(f"{key} > ?", [int(value or 0)])]  # an unfinished rollout's null is not above 0
        return key, f"{key} DESC", [(f"{key} < ?", [int(value)])] if value else []
    except ValueError:
        raise InvalidRequest(f"after is not the next of a page with order={query.order}.", "after") from None


class Listing:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._overview_thread = ThreadPoolExecutor(1, "overview")

    def page(self, query: ListQuery) -> RolloutPage:
        key, order, after = _sorting(query)
        columns, conditions = f"{key}, seq, {SUMMARY_COLUMNS}", [*_conditions(query), *after]
        found = self._select(columns, conditions, f"ORDER BY {order} LIMIT {query.limit + 1}")
        rows, last = found[: query.limit], None
        cursors = [
            f"{value!r}_{seq}".replace("+", "") if query.order in _SORT_KEYS else str(value) for value, seq, *_ in rows
        ]
        if query.order == "finished":  # more may finish at any time
            last = cursors[-1] if rows else query.after or "0"
        elif len(found) > len(rows):
            last = cursors[-1]
        return RolloutPage([read_summary(row[2:]) for row in rows], last, cursors if query.cursors else [])

    async def overview(self, query: OverviewQuery) -> Overview:
        """One at a time, in a thread of its own, so that many of them take neither turns' threads nor every core."""
        return await asyncio.wrap_future(self._overview_thread.submit(self._overview, query))

    def _overview(self, query: OverviewQuery) -> Overview:
        kind, _, key = (query.by or "").partition(".")
        by, paths = _metadata_value(key) if kind == "metadata" else ('json_array("group")' if kind else "NULL", [])
        where, values = _all_of(list(_conditions(query)))
        with self._connect() as db:
            return read_overview(db, by, where, paths + values)

    def ids(self, filters: Filters) -> list[str]:
        """Oldest first."""
        return [rollout_id for (rollout_id,) in self._select("id", list(_conditions(filters)), "ORDER BY seq")]

    def idle(self, since: float) -> list[str]:
        return [rollout_id for (rollout_id,) in self._select("id", [("updated_at < ?", [since])])]

    def _select(self, columns: str, conditions: list[Condition], rest: str = "") -> list[Any]:
        where, values = _all_of(conditions)
        with self._connect() as db:
            return db.execute(f"SELECT {columns} FROM rollouts WHERE {where} {rest}", values).fetchall()

    def _connect(self) -> closing[sqlite3.Connection]:
        db = sqlite3.connect(self._path)
        db.create_function("metadata_value", 2, _metadata_value_in_python, deterministic=True)
        return closing(db)
