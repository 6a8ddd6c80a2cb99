"""A wrong answer from the engine never becomes a sample."""

import base64
import io

import numpy as np
import pytest

from tests.support.fake_engine import Mutate, Routing, Status
from tests.support.media import image, image_part, user
from tests.support.served import assert_exact, refused

IMAGE_PAD = 151655


def edit(*path, to):
    """Replaces the value at `path` in the reply with `to(value)`."""

    def change(reply):
        for step in path[:-1]:
            reply = reply[step]
        reply[path[-1]] = to(reply[path[-1]])

    return Mutate(change)


def choice(*path, to):
    return edit("choices", 0, *path, to=to)


def rows(change):
    def again(text):
        file = io.BytesIO()
        np.save(file, change(np.load(io.BytesIO(base64.b64decode(text)))))
        return base64.b64encode(file.getvalue()).decode()

    return choice("routed_experts", to=again)


def inside_new_range(reply):
    reply["prompt_token_ids"][reply["mm_placeholders"]["image"][1]["offset"] + 1] = 11


MISMATCHES = {
    "first token": edit("prompt_token_ids", 0, to=lambda token: token + 1),
    "a token in the stored image": edit("prompt_token_ids", 5, to=lambda _: 11),
    "last tail token": edit("prompt_token_ids", -1, to=lambda token: token + 1),
    "a token more": edit("prompt_token_ids", to=lambda ids: [*ids, 11]),
    "a token fewer": edit("prompt_token_ids", to=lambda ids: ids[:-1]),
    "only the start": edit("prompt_token_ids", to=lambda ids: ids[:3]),
    "old range moved": edit("mm_placeholders", "image", 0, "offset", to=lambda at: at + 1),
    "new range moved": edit("mm_placeholders", "image", 1, "offset", to=lambda at: at - 1),
    "new range longer": edit("mm_placeholders", "image", 1, "length", to=lambda length: length + 1),
    "new range of another modality": edit("mm_placeholders", to=lambda ranges: {"audio": ranges["image"]}),
    "text inside the new range": Mutate(inside_new_range),
}
ENGINE_ERRORS = {
    "short logprobs": choice("logprobs", "content", to=lambda entries: entries[:-1]),
    "no logprobs": choice("logprobs", to=lambda _: None),
    "another token's logprob": choice("logprobs", "content", 0, "token_id", to=lambda token: token + 1),
    "missing logprob": choice("logprobs", "content", 1, "logprob", to=lambda _: -9999.0),
    "a logit": choice("logprobs", "content", 1, "logprob", to=lambda _: 4.2),
    "short routing": rows(lambda array: array[:-1]),
    "long routing": rows(lambda array: np.concatenate([array, array[:1]])),
    "routing of another shape": rows(lambda array: array[:, :2]),
    "routing as floats": rows(lambda array: array.astype("float32")),
    "routing cut off": choice("routed_experts", to=lambda text: text[:-8]),
    "no routing": choice("routed_experts", to=lambda _: None),
    "short sampling mask": choice("sampling_mask", to=lambda _: [[1]]),
    "versions with a gap": choice("weight_versions", 0, "end", to=lambda end: end - 1),
    "no prompt": edit("prompt_token_ids", to=lambda _: None),
    "no ranges": edit("mm_placeholders", to=lambda _: None),
    "two choices": edit("choices", to=lambda choices: choices * 2),
    "an unknown finish": choice("finish_reason", to=lambda _: "error"),
}


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
@pytest.mark.parametrize("name", MISMATCHES | ENGINE_ERRORS)
async def test_a_bad_answer_stores_nothing_and_the_rollout_goes_on(api, engine, name, how):
    rollout = await api.create()
    first = await api.turn(rollout, None, [user(image_part(image("red")))])
    before, tail = await api.metric("stored_bytes"), [user("And", image_part(image("blue")))]
    engine.fail((MISMATCHES | ENGINE_ERRORS)[name])

    with pytest.raises(Exception, match="prefix_mismatch" if name in MISMATCHES else "engine_error") as caught:
        await getattr(api, how)(rollout, first, tail)
    if name in MISMATCHES:  # found before any token goes out, so a stream gets the status too
        assert (caught.value.status, caught.value.headers["x-should-retry"]) == (502, "false")
        assert caught.value.message == "vLLM prompt tokens do not exactly extend the stored rollout prefix"
    assert await api.metric("prefix_mismatches_total") == (name in MISMATCHES)
    assert await api.metric("stored_bytes") == before

    await api.turn(rollout, first, tail)
    (sample,) = await api.samples(rollout)
    assert_exact(sample, engine.completed[-1], engine)


async def test_placeholders_are_banned_and_one_sampled_anyway_is_an_error(api, engine):
    rollout = await api.create()
    engine.options.obey_bad_words = False
    engine.script([9707, IMAGE_PAD, 1879])
    with refused(502, "engine_error", match="placeholder"):
        await api.turn(rollout, None, "Hi")
    assert "<|image_pad|>" in engine.exchanges[0].params["bad_words"]
    assert await api.samples(rollout) == []


async def test_an_engine_that_ignores_media_is_named(start, engine):
    engine.options.shape = "old-prime-rl"
    api = await start()
    with refused(400, "unsupported_content", match="content_parts"):
        await api.turn(await api.create(), None, [user(image_part(image()))])


async def test_routing_that_begins_late_still_covers_the_branch(start, engine):
    engine.options.routing = None
    api = await start()
    rollout = await api.create()
    first = await api.turn(rollout, None, "Hi")
    await engine.stop()
    engine.options.routing = Routing(3, 2, 8)
    await engine.start()
    await api.turn(rollout, first, "More")
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_an_engine_400_is_the_callers_and_quotes_no_media(api, engine):
    rollout = await api.create()
    engine.fail(Status(400, "cannot identify image file " + base64.b64encode(image() * 50).decode()))
    with refused(400, "invalid_media", "messages[0].content[1]", "cannot identify") as caught:
        await api.turn(rollout, None, [user("See", image_part(image()))])
    assert len(caught.value.message) < 120
    engine.fail(Status(400, "Too many stop strings: 9."))
    with refused(400, "invalid_request", "sampling", "Too many stop strings"):
        await api.turn(rollout, None, [user("See", image_part(image()))])
