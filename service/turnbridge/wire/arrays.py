"""NumPy arrays on the wire: lists in JSON, and `{dtype, shape, data}` with little-endian bytes in MessagePack."""

from itertools import pairwise
from typing import Any, get_args

import msgspec
import numpy as np

Ints = np.ndarray[tuple[int, ...], np.dtype[np.int32]]
Bytes = np.ndarray[tuple[int, ...], np.dtype[np.uint8]]
Bools = np.ndarray[tuple[int, ...], np.dtype[np.bool_]]
Floats = np.ndarray[tuple[int, ...], np.dtype[np.float64]]
IntRows = np.ndarray[tuple[int, int], np.dtype[np.int32]]
FloatRows = np.ndarray[tuple[int, int], np.dtype[np.float32]]
Buffer = bytes | memoryview


def scalar_type(annotation: Any) -> Any:
    """The element type of one of the aliases above."""
    return get_args(get_args(annotation)[1])[0]


def _pack(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.data}


def unpack(annotation: Any, value: Any) -> Any:
    """The `dec_hook` for either encoding."""
    if isinstance(value, dict):
        return np.frombuffer(bytearray(value["data"]), value["dtype"]).reshape(value["shape"])
    return np.array(value, scalar_type(annotation))


def _as_list(array: Any) -> Any:
    """Temperatures are long runs of one float, and formatting it each time would be most of a turn's encoding."""
    if array.dtype.kind == "f" and array.ndim == 1:
        (changes,) = (array[1:] != array[:-1]).nonzero()
        if len(changes) < len(array) // 16:
            runs = pairwise([0, *(changes + 1).tolist(), len(array)])
            text = b"".join((to_json(array.item(start)) + b",") * (end - start) for start, end in runs)
            return msgspec.Raw(b"[%s]" % text[:-1])
    return array.tolist()


to_json = msgspec.json.Encoder(enc_hook=_as_list).encode
to_msgpack = msgspec.msgpack.Encoder(enc_hook=_pack).encode
