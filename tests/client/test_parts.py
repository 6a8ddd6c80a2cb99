"""Media goes in from whatever a caller holds, and comes back with the sampler's pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.client.pictures import PIXELS, awkward_files, oriented, saved
from tests.support import media
from tests.support.fake_engine import FakeEngine
from tests.support.service import OMNI, service
from turnbridge import errors
from turnbridge.client import AsyncClient, audio_part, image_part, user, video_part

BUILDERS = {"image": image_part, "audio": audio_part, "video": video_part}
FORMATS = {"image": media.IMAGE_FORMATS, "audio": media.AUDIO_FORMATS, "video": media.VIDEO_FORMATS}


async def sample_of(client, *content):
    rollout = await client.create(sampling={"max_tokens": 1})
    await rollout.turn({"role": "user", "content": content})
    return (await rollout.samples())[0]


@pytest.mark.parametrize("modality", BUILDERS)
async def test_every_source_sends_the_file_unchanged(modality, tmp_path):
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path / "data", OMNI) as api:
        for format in FORMATS[modality]:
            data, path = getattr(media, modality)(format=format), tmp_path / f"a b#1.{format.upper()}"
            path.write_bytes(data)
            sources = (path, str(path), data, bytearray(data), memoryview(data), media.data_url(data, "x/y"))
            sample = await sample_of(AsyncClient(api.url), path, *map(BUILDERS[modality], sources))
            assert sample.files(modality) == [data] * 7


async def test_a_string_in_a_message_is_text_even_if_it_names_a_file(client, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(media.image())
    assert not (await sample_of(client, str(path), media.data_url(media.image(), "image/png"))).media


async def test_bare_media_as_content_is_never_sent_as_text(client):
    rollout = await client.create()
    assert len((await rollout.turn({"role": "user", "content": media.image()})).media) == 1


def test_a_path_of_no_known_kind_is_refused(tmp_path):
    with pytest.raises(errors.InvalidMedia, match=r"notes\.txt"):
        user(tmp_path / "notes.txt")


async def test_images_are_upright_and_on_white(client):
    rgb, clear = PIXELS[..., :3], PIXELS[..., 3:] < 128
    rotated = saved(Image.fromarray(rgb), exif=oriented(6))
    transparent = saved(Image.fromarray(np.dstack([rgb, np.where(clear, 0, 255).astype(np.uint8)])))
    first, second = (await sample_of(client, rotated, transparent)).images()
    assert np.array_equal(first, np.rot90(rgb, -1))
    assert np.array_equal(second, np.where(clear, 255, rgb))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
async def test_a_pil_image_gives_the_same_pixels_as_its_file(client):
    for name, file in awkward_files().items():
        from_file, from_pil = (await sample_of(client, file, Image.open(io.BytesIO(file)))).images()
        assert from_file.mode == "RGB" and np.array_equal(from_file, from_pil), name
