"""What the benchmarks send. Every input depends on its step's number alone, so each server gets the same."""

import contextlib
import functools
import gettext
import importlib.metadata
import io
import os
import random
import re
import struct
import sysconfig
import wave
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pybase64
from PIL import Image, ImageDraw, ImageFont

from benchmarks.processes import Invalid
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


# A text's or a set of pictures' name, or a path. They are variables so that the engine's process has them too.
TEXT_VARIABLE, PICTURES_VARIABLE = "BENCHMARK_TEXT", "BENCHMARK_PICTURES"
_LEAST_CHARS = 1_000_000
_NUM_PICTURES = 12
_JPEG = b"\xff\xd8"
# turnbridge keeps these as text, and the peers turn them into control tokens, so the samples would differ.
_CONTROL_TEXT = re.compile(r"<\|\w+\|>|</?(tool_call|tool_response|think)>")


def _standard_library():
    """About 10 MB of Python's standard library, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    files = [*root.glob("*.py")]
    files += [file for folder in root.iterdir() if folder.name not in skipped for file in folder.rglob("*.py")]
    kept = sorted(file for file in files if skipped.isdisjoint(file.relative_to(root).parts))
    return [file.read_text("utf-8") for file in kept]


def _descriptions():
    """English prose with some markup: the installed packages' descriptions, and Python's language reference."""
    descriptions = {package.metadata.json.get("description", "") for package in importlib.metadata.distributions()}
    return sorted(descriptions | set(topics.values()))


def _translations():
    """Mostly not ASCII: the system's translated messages in a dozen languages."""
    languages = ["zh_CN", "zh_TW", "ja", "ko", "ru", "uk", "el", "vi", "th", "hi", "ar", "de"]
    files = sorted(file for name in languages for file in Path("/usr/share/locale", name).glob("LC_MESSAGES/*.mo"))
    random.Random(0).shuffle(files)
    texts = []
    for file in files:
        with contextlib.suppress(ValueError, IndexError):  # Python cannot read some catalogues' headers
            texts.append("\n".join(gettext.GNUTranslations(io.BytesIO(file.read_bytes()))._catalog.values()))
    return texts


TEXTS = {"code": _standard_library, "prose": _descriptions, "languages": _translations}


def _files(path):
    return sorted(file for file in (Path(path), *Path(path).rglob("*")) if file.is_file())


@functools.cache
def corpus():
    """What tool results and replies are cut from."""
    name = os.environ.get(TEXT_VARIABLE, "code")
    texts = TEXTS[name]() if name in TEXTS else [file.read_text("utf-8", "replace") for file in _files(name)]
    text = _CONTROL_TEXT.sub("", "".join(texts))
    if len(text) < _LEAST_CHARS:
        raise Invalid(f"the text {name} has {len(text):,} characters, and needs {_LEAST_CHARS:,}")
    return text


def label(step):
    """Ends each tail. It makes the tail unique, and the engine picks its reply by it."""
    return f"[step {step}]"


def code(step, num_chars):
    """Consecutive steps get consecutive pieces, so nothing repeats until the source runs out."""
    source, ending = corpus(), "\n" + label(step)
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


def _page(number):
    """A window full of small text, as a PNG."""
    image, font = Image.new("RGB", SCREEN, (250, 248, 244)), ImageFont.load_default(11 + number % 4)
    draw, words = ImageDraw.Draw(image), " ".join(code(number, 40_000).split())
    for row in range(8 + 3 * number):
        draw.text((12, 8 + 16 * row), words[220 * row : 220 * (row + 1)], (20, 30, 40 * (row % 5)), font)
    return _png(np.array(image))


def _photo(number):
    """Smooth colours with grain, as a JPEG."""
    generator, file = np.random.default_rng(number), io.BytesIO()
    colours = Image.fromarray(generator.integers(40, 215, (18, 32, 3), np.uint8)).resize(SCREEN, Image.BICUBIC)
    grain = generator.integers(2 + 3 * number, size=(*SCREEN[::-1], 3), dtype=np.uint8)
    Image.fromarray(np.array(colours) + grain).save(file, "jpeg", quality=90)
    return file.getvalue()


PICTURES = {"noise": None, "pages": _page, "photos": _photo}


@functools.cache
def _pictures(num_bytes):
    name = os.environ.get(PICTURES_VARIABLE, "noise")
    if name == "noise":
        return [_noisy_png(num_bytes)]
    if name in PICTURES:
        return [*map(PICTURES[name], range(_NUM_PICTURES))]
    if files := [file.read_bytes() for file in _files(name) if file.suffix.lower() in (".png", ".jpg", ".jpeg")]:
        return files
    raise Invalid(f"{name} has no PNG or JPEG file")


def screenshot(step, num_bytes):
    """One of the pictures, of which only the noise follows `num_bytes`.

    A comment after the header makes it a new file, as no bridge decodes the pixels.
    """
    pictures = _pictures(num_bytes)
    file = pictures[step % len(pictures)]
    if file.startswith(_JPEG):
        return _JPEG + b"\xff\xfe\0\x0e%12d" % step + file[2:]
    chunk = b"tEXtComment\0%12d" % step
    return file[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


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
    file = make(step, num_bytes)
    url = f"data:{modality}/{'jpeg' if file.startswith(_JPEG) else format};base64,{pybase64.b64encode_as_string(file)}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
