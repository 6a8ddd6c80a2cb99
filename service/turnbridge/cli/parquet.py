"""Samples as Parquet. The schema comes from the wire type, so it is the same whatever the rows hold."""

from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from turnbridge.wire.arrays import scalar_type, to_json
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import Sample

_ROW_GROUP_BYTES = 2**25
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.large_binary()}
_FREE_FORM = (list[ChatMessage], list[dict[str, Any]], Sampling)


class _Column(NamedTuple):
    type: Any
    plain: Any
    """The same with strings for JSON, since pyarrow builds no nested JSON type from Python's values."""
    convert: Callable[[Any], Any] = lambda value: value

    def value(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


def _column(kind: Any) -> _Column:
    """What has no fixed shape, such as metadata and messages, gets Parquet's JSON type."""
    if get_origin(kind) in (Union, UnionType) and len(options := {*get_args(kind)} - {NoneType}) == 1:
        (kind,) = options
    origin = get_origin(kind)
    if origin is Literal:
        kind = type(get_args(kind)[0])
    if kind in _SCALARS:
        return _Column(_SCALARS[kind], _SCALARS[kind])
    if origin is np.ndarray:
        numbers = pa.list_(pa.from_numpy_dtype(scalar_type(kind)))
        is_flat = get_args(kind)[0] != tuple[int, int]
        return _Column(numbers, numbers) if is_flat else _Column(pa.list_(numbers), pa.list_(numbers), list)
    if kind not in _FREE_FORM and origin in (list, tuple):
        item = _column(get_args(kind)[0])
        return _Column(pa.list_(item.type), pa.list_(item.plain), lambda items: list(map(item.value, items)))
    if kind not in _FREE_FORM and isinstance(kind, type) and issubclass(kind, Struct):
        fields = {name: _column(hint) for name, hint in get_type_hints(kind).items()}
        return _Column(
            pa.struct({name: field.type for name, field in fields.items()}),
            pa.struct({name: field.plain for name, field in fields.items()}),
            lambda value: {name: field.value(getattr(value, name)) for name, field in fields.items()},
        )
    return _Column(pa.json_(), pa.string(), to_json)


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self._row = _column(Sample)
        self._rows: list[dict[str, Any]] = []
        self._size = 0
        self._writer = pq.ParquetWriter(path, pa.schema(self._row.type), compression="zstd")
        self.close = self._writer.close

    def write(self, sample: Sample) -> None:
        self._rows.append(row := self._row.value(sample))
        self._size += _size_of(row)
        if self._size >= _ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            table = pa.Table.from_pylist(self._rows, pa.schema(self._row.plain))
            self._writer.write_table(table.cast(self._writer.schema))
        self._rows, self._size = [], 0


def _size_of(value: Any) -> int:
    """About how much memory it takes."""
    if isinstance(value, dict | list):
        return 64 + sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return 128 + value.nbytes
    return 32 + (len(value) if isinstance(value, str | bytes | bytearray) else 0)
