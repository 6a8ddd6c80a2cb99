"""Exports whose files go out in pieces."""

import base64

import msgspec
import pytest

from tests.support.media import image_part, noise_image, user


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize("path", ["/rollouts/{}/samples?", "/samples?id={}&"])
async def test_files_of_many_pieces_arrive_whole(api, codec, path):
    files = [noise_image(0, (900, 900), "bmp") + bytes(extra) for extra in range(3)]  # each way for base64 to end
    urls = [f"data:image/bmp;base64,{base64.b64encode(file).decode()}" for file in files]
    rollout = await api.create()
    await api.turn(rollout, None, [user(*map(image_part, files))])

    async def export(query):
        async with api.http.get(path.format(rollout) + query, headers={"Accept": codec.__name__}) as response:
            return codec.decode(await response.read())

    (sample,) = (await export("media=inline&messages=true"))["samples"]
    assert [item["url"] for item in sample["media"]] == urls
    assert [part["image_url"]["url"] for part in sample["messages"][0]["content"]] == urls
    assert list((await export("media=table"))["media"].values()) == urls
