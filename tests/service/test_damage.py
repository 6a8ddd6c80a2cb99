"""Stored bytes that a power cut or a failing disk has damaged."""

import hashlib

import msgspec
import pytest

from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import service

DAMAGE = {
    "last byte": lambda data: data[:-1] + b"\xee",
    "first bytes": lambda data: b"\xff" * 4 + data[4:],
    "cut": lambda data: data[:-10],
    "empty": lambda data: b"",
    "missing": None,
}


def damage(path, how, start=0):
    data = path.read_bytes()
    path.write_bytes(data[:start] + DAMAGE[how](data[start:])) if DAMAGE[how] else path.unlink()


def picture(seed):
    return [user(image_part(noise_image(seed)))]


def file_of(folder, seed):
    return folder / "data/media" / hashlib.sha256(noise_image(seed)).hexdigest()


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_picture_sent_again_mends_the_stored_one_for_every_rollout(api, tmp_path, how):
    old, new = await api.create(), await api.create()
    await api.turn(old, None, picture(1))
    damage(file_of(tmp_path, 1), how)
    with refused(500, "internal_error", match="damaged"):
        await api.samples(old)
    await api.turn(new, None, picture(1))
    for rollout in (old, new):
        assert (await api.samples(rollout))[0]["media"][0]["url"] == picture(1)[0]["content"][0]["image_url"]["url"]
    assert list((tmp_path / "data/pending").iterdir()) == []


@pytest.mark.parametrize("forgets", [False, True], ids=["engine has it", "engine needs it"])
async def test_a_resent_history_mends_its_pictures(api, engine, tmp_path, forgets):
    rollout, messages = await api.create(), picture(1)

    async def go_on():
        reply = await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": messages})
        messages.extend([reply["choices"][0]["message"], user("More")])

    await go_on()
    damage(file_of(tmp_path, 1), "cut")
    if forgets:
        engine.clear_media_cache()
    await go_on()
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("how", ["last byte", "first bytes", "cut", "empty"])
async def test_a_damaged_last_turn_is_left_out_and_the_rest_goes_on(engine, tmp_path, how, restarts):
    async def check(api):
        with refused(500, "internal_error", "parent", "damaged"):
            await api.turn(rollout, second, "Three")
        with refused(500, "internal_error", "leaf", "damaged"):
            await api.samples(rollout, leaf=second["id"])
        tree, export = await api.tree(rollout), await api.call("GET", f"/rollouts/{rollout}/samples")
        assert ([turn["id"] for turn in tree["turns"]], tree["damaged_turns"]) == ([first["id"]], [second["id"]])
        assert [sample["token_ids"] for sample in export["samples"]] == [first["token_ids"]]
        async with api.http.get(f"/rollouts/{rollout}/samples", headers={"Accept": "application/msgpack"}) as reply:
            assert msgspec.msgpack.decode(await reply.read())["damaged_turns"] == export["damaged_turns"]
        assert export["damaged_turns"] == [second["id"]]
        assert len((await api.call("GET", f"/rollouts/{rollout}/outline"))["turns"]) == 1

        history = [user("One"), first["message"], user("Two"), second["message"], user("Three")]
        reply = await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": history})
        (sample,) = await api.samples(rollout)
        assert sample["turns"] == [first["id"], reply["id"]]
        assert_exact(sample, engine.completed[-1], engine)

    async with service(engine.url, tmp_path / "data") as api:
        rollout = await api.create()
        first, path = await api.turn(rollout, None, "One"), tmp_path / "data/rollouts" / rollout
        start = path.stat().st_size
        second = await api.turn(rollout, first, "Two")
        await api.samples(rollout)
        damage(path, how, start)
        if not restarts:
            await check(api)
    if restarts:
        async with service(engine.url, tmp_path / "data") as api:
            await check(api)


async def test_damage_beyond_the_first_megabytes_of_an_export_does_not_break_it_off(api, tmp_path):
    rollout = await api.create()
    await api.turn(rollout, None, [user(image_part(noise_image(0, (1000, 1000))))])
    spoiled = await api.turn(rollout, None, picture(1))
    damage(file_of(tmp_path, 1), "last byte")
    export = await api.call("GET", f"/rollouts/{rollout}/samples")
    assert (len(export["samples"]), export["damaged_turns"]) == (1, [spoiled["id"]])
