"""Bridged tokens against two independent renderers, on the real tokenizers."""

from hypothesis import given, settings
from hypothesis import strategies as st
from renderers import Qwen3VLRendererConfig
from renderers.qwen3_vl import Qwen3VLRenderer

from tests.render.chats import (
    IMAGE,
    ROOM,
    TOOLS,
    VIDEO,
    assistant,
    call,
    openai_form,
    parse,
    result,
    system,
    user,
    whole_text,
)
from tests.render.checkpoints import BAGEL, GRANITE, QWEN3_OMNI, QWEN3_VL, SMOLVLM, renderer, tokenizer
from turnbridge.chat import Setup
from turnbridge.render.types import Previous

WORDS = ["a", "user", "assistant", "Picture 1", " ", "  ", "\n", "\n\n", "\t", "42", ".", '"', "\\", "<", "|>", "{{"]
WORDS += ["é", "e\u0301", "你好", "🦙", "\r\n", "\x00", "def f(x):\n    return x\n" * 5]
texts = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
# A reply that starts with whitespace would merge with the generation prompt, so no model could sample it canonically.
answers = texts.map(lambda text: f"So{text}")


@st.composite
def conversations(draw, media, with_tools):
    """Tails and replies in turn, ending in a tail."""
    parts = st.lists(st.one_of(texts, *map(st.just, media)), min_size=1, max_size=4)
    turns = [[*([system(draw(answers))] if draw(st.booleans()) else []), user(*draw(parts))]]
    for number in range(draw(st.integers(1, 4))):
        calls = [call(10 * number + n, code=draw(texts)) for n in range(draw(st.integers(0, 2 * with_tools)))]
        tail = [result(each, *draw(parts)) for each in calls]
        if not calls or draw(st.booleans()):
            tail.append(user(*draw(parts)))
        if draw(st.booleans()):
            tail += [assistant(draw(answers)), user(*draw(parts))]
        turns += [assistant(draw(answers), calls=calls), tail]
    return turns


def bridged(model, setup, turns, cut=False):
    """Each turn's whole prompt, the conversation up to it, and its parent's prompt and completion."""
    bridge, oracle = renderer(model), tokenizer(model)
    ids, history, previous, parent = [], [], None, None
    for messages, reply in zip(turns[::2], [*turns[1::2], None], strict=True):
        tail = bridge.render(setup, messages, previous, max_tokens=ROOM)
        ids, history = ids + tail.token_ids, history + messages
        yield ids, history, parent
        if reply:
            whole = whole_text(oracle, setup, [*history, reply], ["So"], generation_prompt=False)
            sampled = oracle.encode(whole, add_special_tokens=False)[len(ids) :]
            sampled = sampled[: sampled.index(bridge.stop_token_ids[0]) + (not cut)]
            previous = Previous(reply, parse(bridge, sampled, setup, tail, cut=cut).carry)
            parent = ids, sampled, messages
            ids, history = ids + sampled, [*history, reply]


def assert_equals_the_template(model, setup, turns, cut):
    for ids, history, _ in bridged(model, setup, turns, cut):
        form = {GRANITE: "joined", SMOLVLM: "lists"}.get(model, "natural")
        assert ids == tokenizer(model).apply_chat_template(
            openai_form(history, form),
            tools=setup.tools or None,
            add_generation_prompt=True,
            return_dict=False,
            **setup.template_kwargs,
        )


@given(conversations([IMAGE, VIDEO], with_tools=True), st.booleans(), st.booleans())
def test_qwen3_vl_equals_apply_chat_template(turns, numbered, cut):
    assert_equals_the_template(QWEN3_VL, Setup(TOOLS, {"add_vision_id": numbered}), turns, cut)


@given(st.data(), st.sampled_from([SMOLVLM, GRANITE, QWEN3_OMNI, BAGEL]), st.booleans())
def test_other_checkpoints_equal_apply_chat_template(data, model, cut):
    media = [type(IMAGE)(modality, "hash") for modality in sorted(renderer(model).modalities)]
    turns = data.draw(conversations(media, with_tools=False))
    if turns[0][0].role != "system":  # granite's default one holds the date, which can change mid-test
        turns[0].insert(0, system("Be brief."))
    assert_equals_the_template(model, Setup(), turns, cut)


@settings(max_examples=60)
@given(conversations([IMAGE], with_tools=True), st.booleans())
def test_qwen3_vl_equals_the_renderers_package(turns, numbered):
    peer = Qwen3VLRenderer(tokenizer(QWEN3_VL), Qwen3VLRendererConfig(add_vision_id=numbered))
    options = {"tools": TOOLS, "process_multimodal": False}
    setup, seen = Setup(TOOLS, {"add_vision_id": numbered}), 0
    for ids, history, parent in bridged(QWEN3_VL, setup, turns):
        assert ids == peer.render(openai_form(history), add_generation_prompt=True, **options).token_ids
        tail, seen = history[seen:], len(history) + 1
        # The peer's own bridge takes no assistant message, and needs processed media to number it.
        if parent and not numbered and all(message.role != "assistant" for message in tail):
            assert ids == peer.bridge_to_next_turn(parent[0], parent[1], openai_form(tail), **options).token_ids
