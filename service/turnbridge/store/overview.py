"""Counts, sums and histograms of the rollouts that match a filter.

SQLite does all the work on single rollouts. It holds no GIL meanwhile, so the event loop keeps its speed.
"""

import math
import sqlite3
from typing import Any

import msgspec

from turnbridge.wire.overview import MAX_BINS, MAX_SLICES, Bin, Overview, Slice, Tally

_COLUMNS = "finished, failed, num_cut, num_forks, num_bad_calls, reward, num_tokens, num_sampled, weight_versions"
_TALLY = """count(*), sum(finished), sum(failed), sum(num_cut > 0), sum(num_forks > 0), sum(num_bad_calls > 0),
    count(reward), total(reward), sum(num_tokens), sum(num_sampled)"""
_MAX_VALUE_CHARS = 300  # a longer value, such as a whole prompt, makes no label and would fill the memory


def read_overview(db: sqlite3.Connection, by: str, where: str, values: list[Any]) -> Overview:
    """`by` is SQL for a JSON list that starts with a rollout's value. `values` are those of `by`, then of `where`."""
    db.execute("PRAGMA temp_store = MEMORY")
    # One pass over the filters, and every figure is of the same moment.
    columns = f"{_COLUMNS}, substr({by}, 1, {_MAX_VALUE_CHARS + 1}) AS slice"
    db.execute(f"CREATE TEMP TABLE matched AS SELECT {columns} FROM rollouts WHERE {where}", values)
    total = db.execute(f"SELECT {_TALLY} FROM matched").fetchone()
    return Overview(
        total=Tally(*total) if total[0] else Tally(*[0] * len(total)),
        reward=_bins(db, "reward"),
        tokens=_bins(db, "num_tokens"),
        sampled=_bins(db, "num_sampled"),
        versions=_slices(db, "json_array(value)", "matched, json_each(weight_versions)"),
        slices=_slices(db, "slice", "matched"),
    )


def _bins(db: sqlite3.Connection, column: str) -> list[Bin]:
    """Edges are multiples of a power of ten, so the bins of two replicas nest whatever their widths."""
    low, high = db.execute(f"SELECT min({column}), max({column}) FROM matched").fetchone()
    if low is None:
        return []
    least_width = max(high / MAX_BINS - low / MAX_BINS, max(-low, high) * 1e-6, 1e-300)
    width = 10.0 ** math.ceil(math.log10(least_width))
    # The small addend keeps 0.3 / 0.1, which is 2.9999999999999996, in bin 3.
    sql = f"""SELECT min({column}), max({column}), count(*) FROM matched WHERE {column} IS NOT NULL
        GROUP BY CAST({column} / ? - ? + 1e-9 AS INTEGER) ORDER BY 1"""
    return [Bin(*row) for row in db.execute(sql, (width, math.floor(low / width)))]


def _slices(db: sqlite3.Connection, listed_value: str, source: str) -> list[Slice]:
    sql = f"""SELECT {_TALLY}, {listed_value} AS listed FROM {source}
        WHERE length(listed) <= {_MAX_VALUE_CHARS} AND listed NOT LIKE '[null%' GROUP BY listed
        ORDER BY CAST(ltrim(listed, '["') AS REAL) DESC, listed DESC LIMIT {MAX_SLICES}"""
    slices: dict[str, list[Any]] = {}
    for *sums, listed in reversed(db.execute(sql).fetchall()):
        value = _filter_text(msgspec.json.decode(listed)[0])
        before = slices.get(value, [0] * len(sums))
        slices[value] = [None if None in pair else sum(pair) for pair in zip(before, sums, strict=True)]
    return [Slice(*sums, value=value) for value, sums in slices.items()]  # type: ignore[misc]


def _filter_text(value: object) -> str:
    """One filter matches 12, 12.0 and "12", so they are one slice."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
