"""The pixels that vLLM takes from an image file: upright, RGB, and on white where it was transparent."""

import struct
import threading
from contextlib import suppress

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from turnbridge.errors import InvalidMedia

_NONE, _UP = 0, 2
"""PNG's row filters: the bytes as they are, or their differences from the row above."""
_FLAT = 0.75
"""Where more than this share of the pixels repeat their left neighbour, a strip is taken for text and panels."""
_STRIP_BYTES = 1 << 18
"""An image is compressed in strips that fit the CPU's cache."""
_LOADING = threading.Lock()
"""Pillow reads a file at first use, and fails if two threads do. The rollouts of a group often share an image."""


def _is_transparent(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def is_plain(image: Image.Image) -> bool:
    """Whether a bare `convert("RGB")` gives the same pixels as `as_sampled`."""
    with suppress(Exception):
        return not _is_transparent(image) and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def as_sampled(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # broken EXIF fails in many ways, and vLLM then leaves the image as it is
        image = ImageOps.exif_transpose(image)
    if not _is_transparent(image):
        return image.convert("RGB")
    layer, canvas = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def to_png(image: Image.Image) -> bytes:
    """A file that holds `as_sampled(image)` and no metadata, so that every decoder reads it alike.

    Pillow's writer tries several filters on every row, and takes five to ten times as long.
    The same pixels give the same file, whatever they were read from, so the service stores them once.
    """
    with _LOADING:
        image.load()
    if image.mode != "RGB" or not is_plain(image):
        image = as_sampled(image)
    width, height = image.size
    if not width or not height:
        raise InvalidMedia(f"An image of {width} x {height} pixels is empty.")
    stream, step = isal_zlib.compressobj(2), max(1, _STRIP_BYTES // (3 * width))
    data = [stream.compress(_scanlines(image, top, min(top + step, height)).data) for top in range(0, height, step)]
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB, not interlaced
    chunks = [*_chunk(b"IHDR", [header]), *_chunk(b"IDAT", [*data, stream.flush()]), *_chunk(b"IEND", [])]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks])


def _scanlines(image: Image.Image, top: int, bottom: int) -> NDArray[np.uint8]:
    """Those rows, each after its filter's number. Photos shrink only with a filter, and text shrinks best without."""
    strip = image.crop((0, top - 1, image.width, bottom))  # above the image is black, to Pillow as to PNG
    pixels = np.frombuffer(strip.tobytes(), np.uint8).reshape(strip.height, -1)
    rows, above = pixels[1:], pixels[:-1]
    lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    sample = rows[::8]
    if np.count_nonzero(sample[:, 3:] == sample[:, :-3]) > _FLAT * sample.size:
        lines[:, 0], lines[:, 1:] = _NONE, rows
    else:
        lines[:, 0] = _UP
        np.subtract(rows, above, out=lines[:, 1:])
    return lines.reshape(-1)


def _chunk(kind: bytes, data: list[bytes]) -> list[bytes]:
    checksum = isal_zlib.crc32(kind)
    for piece in data:
        checksum = isal_zlib.crc32(piece, checksum)
    return [sum(map(len, data)).to_bytes(4), kind, *data, checksum.to_bytes(4)]
