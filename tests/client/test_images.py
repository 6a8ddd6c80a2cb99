"""The PNG that a PIL image is sent as."""

import io
import os
import random
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.client.pictures import PIXELS, awkward_files, saved
from tests.support.paths import ENGINE_PYTHON
from turnbridge import errors
from turnbridge.client.images import as_sampled, to_png


def page(width, height, seed=0):
    """Text above and a shaded, grainy picture below, which take different filters."""
    rng = np.random.default_rng(seed)
    pixels = (rng.integers(0, 256, (1, width, 3)) + rng.integers(0, 2, (height, width, 3)).cumsum(0)).astype(np.uint8)
    pixels[: height // 2] = 250
    image = Image.fromarray(pixels)
    for top in range(0, min(height // 2, 600), 14):
        ImageDraw.Draw(image).text((top % 50, top), f"Line {top} of a page, with some words on it. " * 3, "black")
    return image


def assert_holds(file, image):
    Image.open(io.BytesIO(file)).verify()  # each chunk's checksum
    assert len(zlib.decompress(file[41:-16])) == image.height * (1 + 3 * image.width)
    read = Image.open(io.BytesIO(file))
    assert (read.mode, read.size, read.tobytes(), read.info) == ("RGB", image.size, image.tobytes(), {})


def test_any_size_keeps_its_pixels():
    rng = random.Random(0)
    sizes = [(1, 1), (1, 90_000), (90_000, 3), (1280, 68), (1280, 69), (1280, 720)]
    for size in sizes + [(rng.randint(1, 900), rng.randint(1, 600)) for _ in range(15)]:
        image = page(*size)
        assert_holds(to_png(image), image)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "F"])
def test_any_mode_is_sent_as_sampled(mode):
    image = Image.fromarray(PIXELS).convert("RGB" if mode in ("YCbCr", "HSV") else "RGBA").convert(mode)
    assert_holds(to_png(image), as_sampled(image))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", awkward_files())
def test_an_opened_file_is_sent_as_sampled(name):
    file = awkward_files()[name]
    assert_holds(to_png(Image.open(io.BytesIO(file))), as_sampled(Image.open(io.BytesIO(file))))


def test_the_file_is_about_as_small_as_pillows():
    image = page(1280, 720)
    for part in (image.crop((0, 0, 1280, 360)), image.crop((0, 360, 1280, 720))):
        assert len(to_png(part)) < 1.3 * len(saved(part, compress_level=1))


def test_threads_that_share_an_unread_image_all_get_the_same_file():
    image = page(1280, 720)
    file, expected = saved(image, compress_level=1), to_png(image)
    with ThreadPoolExecutor(8) as threads:
        for _ in range(3):
            assert set(threads.map(to_png, [Image.open(io.BytesIO(file))] * 8)) == {expected}


LOAD = """
import pathlib, sys
from vllm.multimodal.media.image import ImageMediaIO
for file in pathlib.Path(sys.argv[1]).glob("*.png"):
    file.with_suffix(".rgb").write_bytes(ImageMediaIO().load_bytes(file.read_bytes()).media.tobytes())
"""


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_vllms_loader_reads_the_same_pixels(tmp_path):
    images = [page(1920, 1080), page(333, 777), *(Image.open(io.BytesIO(file)) for file in awkward_files().values())]
    for number, image in enumerate(images):
        (tmp_path / f"{number}.png").write_bytes(to_png(image))
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    subprocess.run([ENGINE_PYTHON, "-c", LOAD, tmp_path], env=environment, check=True)
    for number, image in enumerate(images):
        assert (tmp_path / f"{number}.rgb").read_bytes() == as_sampled(image).tobytes()


def test_an_empty_image_is_refused():
    with pytest.raises(errors.InvalidMedia, match="0 x 5"):
        to_png(Image.new("RGB", (0, 5)))
