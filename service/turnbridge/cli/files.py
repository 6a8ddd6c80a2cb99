"""Samples as a JSON Lines or Parquet file. It is written under another name, and gets its own only when it is whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from msgspec import Struct, structs

from turnbridge.client import Sample

_TYPED_BYTES = 10 * 2**20
"""`datasets` takes a JSON Lines file's column types from this much of its start, and fails on any other type later."""
_MAX_EXAMPLES = 64
_COPY_BYTES = 2**23


@contextmanager
def sample_file(target: str) -> Iterator[Callable[[Sample], None]]:
    """Gives the function that writes a row. After any failure, `target` is as it was or is not there."""
    is_url = "://" in target
    name = unquote(urlsplit(target).path) if is_url else target
    is_local = not is_url or target.startswith(("file:///", "file://localhost/"))
    if not name.endswith((".jsonl", ".parquet")):
        raise ValueError("FILE must end in .jsonl or .parquet.")
    if (name.endswith(".parquet") or not is_local) and not find_spec("pyarrow"):
        raise ValueError("Parquet and object stores need pyarrow: pip install 'turnbridge[parquet]'")
    with _renamed(Path(name)) if is_local else _uploaded(target) as partial:
        if name.endswith(".parquet"):
            from turnbridge.cli.parquet import ParquetFile

            with closing(ParquetFile(partial)) as parquet:
                yield parquet.write
                parquet.flush()
        else:
            with closing(_JsonLines(partial)) as lines:
                yield lines.write
                lines.put_examples_first()


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{path} is a folder." if path.is_dir() else f"There is no folder {path.parent}.")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _uploaded(url: str) -> Iterator[Path]:
    """pyarrow cannot abort an upload, only end it. So it starts once the file is whole in a temporary folder."""
    from pyarrow.fs import FileSystem

    store, path = FileSystem.from_uri(url)
    with tempfile.TemporaryDirectory(prefix="turnbridge-") as folder:
        yield (partial := Path(folder, "partial"))
        upload = store.open_output_stream(path)
        try:
            with upload, partial.open("rb") as file:
                shutil.copyfileobj(file, upload, _COPY_BYTES)
        except BaseException:
            with suppress(OSError):
                store.delete_file(path)
            raise


class _JsonLines:
    """Each line is a sample as the API's JSON has it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("w+b")
        self.close = self._file.close
        self._shapes: set[tuple[str, object]] = set()
        self._examples: list[tuple[int, int]] = []
        """The start and end of each row that was the first to have some field or type."""

    def write(self, sample: Sample) -> None:
        start = self._file.tell()
        self._file.writelines((sample.to_json(), b"\n"))
        if len(self._examples) < _MAX_EXAMPLES and not (shapes := set(_shapes(sample, ""))) <= self._shapes:
            self._shapes |= shapes
            self._examples.append((start, self._file.tell()))

    def put_examples_first(self) -> None:
        """Only if one of them, such as the first row with an image or a fork, comes too late for `datasets`."""
        if not self._examples or self._examples[-1][0] < _TYPED_BYTES:
            return
        edges = [0, *(edge for example in self._examples for edge in example), self._file.tell()]
        others = zip(edges[::2], edges[1::2], strict=True)
        self._path.unlink()  # it stays open, to be read
        with self._path.open("wb") as reordered:
            for start, end in (*self._examples, *others):
                self._file.seek(start)
                reordered.writelines(
                    self._file.read(min(_COPY_BYTES, end - at)) for at in range(start, end, _COPY_BYTES)
                )


def _shapes(value: Any, path: str) -> Iterator[tuple[str, object]]:
    """The type of each value that is not null, by its path."""
    if isinstance(value, Struct):
        value = structs.asdict(value)
    if value is not None:
        yield path, len(value) > 0 if isinstance(value, np.ndarray) else type(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _shapes(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _shapes(item, f"{path}[]")
