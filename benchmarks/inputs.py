"""What the benchmarks send. Every input depends on its step's number alone, so each server gets the same."""

import functools
import io
import struct
import sysconfig
import wave
import zlib
from pathlib import Path

import numpy as np
import pybase64
from PIL import Image

from tests.support import media

SCREEN = (1280, 720)
SCREEN_TOKENS = 880  # what Qwen3-VL makes of it

SYSTEM = "You are a careful software engineer. Use the tools to finish the task."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]},
        },
    }
    for name, description, argument in [
        ("read_file", "Read a file of the repository.", "path"),
        ("search", "Find a pattern in the repository.", "pattern"),
        ("run", "Run a shell command and return its output.", "command"),
    ]
]


@functools.cache
def source_code():
    """About 10 MB of Python's standard library, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    files = [*root.glob("*.py")]
    files += [file for folder in root.iterdir() if folder.name not in skipped for file in folder.rglob("*.py")]
    kept = sorted(file for file in files if skipped.isdisjoint(file.relative_to(root).parts))
    return "".join(file.read_text("utf-8") for file in kept)


def label(step):
    """Ends each tail. It makes the tail unique, and the engine picks its reply by it."""
    return f"[step {step}]"


def code(step, num_chars):
    """Consecutive steps get consecutive pieces, so nothing repeats until the source runs out."""
    source, ending = source_code(), "\n" + label(step)
    start = step * num_chars % (len(source) - num_chars)
    return source[start : start + num_chars - len(ending)] + ending


def _png(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png", **options)
    return file.getvalue()


@functools.cache
def _noisy_png(num_bytes):
    width, height = SCREEN if num_bytes < 2_000_000 else (2560, 1440)
    pixels = np.full(height * width * 3, 240, np.uint8)
    pixels[:num_bytes] = np.random.default_rng(0).integers(256, size=num_bytes)
    return _png(pixels.reshape(height, width, 3))


def screenshot(step, num_bytes):
    """A PNG of about `num_bytes`. A comment after the header makes it a new file, as no bridge decodes the pixels."""
    png, chunk = _noisy_png(num_bytes), b"tEXtComment\0%12d" % step
    return png[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def picture(step):
    """A screenshot of about 300 kB with pixels of its own, for an engine that looks at them."""
    pixels = np.full((*SCREEN[::-1], 3), 240, np.uint8)
    pixels[:74] = np.random.default_rng(step).integers(256, size=pixels[:74].shape)
    return _png(pixels, compress_level=1)


def recording(step, num_bytes):
    """A WAV file of noise, at 32,000 bytes a second."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(step).integers(-4000, 4000, num_bytes // 2, np.int16))
    return file.getvalue()


def clip(step, num_bytes):
    """A short MP4 file, brought to size by a `free` box of noise."""
    padding = np.random.default_rng(step).bytes(num_bytes)
    return _short_video() + struct.pack(">I4s", len(padding) + 8, b"free") + padding


_short_video = functools.cache(media.video)
_MAKERS = {"image": (screenshot, "png"), "audio": (recording, "wav"), "video": (clip, "mp4")}


def media_part(modality, step, num_bytes):
    make, format = _MAKERS[modality]
    url = f"data:{modality}/{format};base64,{pybase64.b64encode_as_string(make(step, num_bytes))}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
