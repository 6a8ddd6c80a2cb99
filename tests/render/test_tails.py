"""What a tail holds, and what is refused."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from tests.render.chats import (
    AUDIO,
    IMAGE,
    ROOM,
    TOOLS,
    VIDEO,
    WITH_TOOLS,
    after,
    assistant,
    call,
    parse,
    result,
    system,
    tool,
    user,
)
from tests.render.checkpoints import BAGEL, GRANITE, QWEN3_OMNI, QWEN3_VL, SMOLVLM, renderer, tokenizer
from tests.render.conformance import public
from turnbridge.chat import Attachment, Call, Message, Setup
from turnbridge.errors import ContextLengthExceeded, InvalidRequest, UnsupportedContent
from turnbridge.render.types import Carry, Previous

PLAIN = Setup()
LOOKUP = call(1, code="a")


def root(bridge, *messages, setup=PLAIN):
    return bridge.render(setup, messages, None, max_tokens=ROOM)


def following(bridge, reply, *messages, setup=PLAIN, cut=False):
    previous = after(bridge, setup, root(bridge, user("Hi"), setup=setup), reply, cut)
    return bridge.render(setup, messages, previous, max_tokens=ROOM)


def content(bridge, tail):
    return [bridge.decode(tail.token_ids[start:end]) for start, end in tail.content]


def placed(*messages):
    """Give each message and attachment its origin, as intake does."""

    def place(part, origin):
        return structs.replace(part, origin=origin) if isinstance(part, Attachment) else part

    return [
        structs.replace(
            message,
            origin=f"messages[{i}]",
            parts=tuple(place(part, f"messages[{i}].content[{j}]") for j, part in enumerate(message.parts)),
        )
        for i, message in enumerate(messages)
    ]


def test_the_close_is_owed_in_part_after_a_stop_and_whole_after_a_cut():
    bridge = renderer(QWEN3_VL)
    rest = "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"
    for reply in (assistant("Yes"), assistant(calls=[LOOKUP])):
        assert bridge.decode(following(bridge, reply, user("More")).token_ids) == rest
        assert bridge.decode(following(bridge, reply, user("More"), cut=True).token_ids) == "<|im_end|>" + rest


@pytest.mark.parametrize(
    ("name", "sampled", "closing"),
    [
        ("qwen3", "<think>\nHm", "\n</think>\n\n<|im_end|>"),
        ("qwen3_8", "Hm", "\n</think>\n\n<|im_end|>"),
        ("qwen3_vl", "<think>Hm", "</think><|im_end|>"),
        ("glm5", "Hm", "</think><|user|>"),
        ("deepseekv4_1_flash", "<think>Hm", "</think><｜end▁of▁sentence｜>"),
        ("gemma4_v10", "<|channel>thought\nHm", "\n<channel|><turn|>"),
        ("mistral_large_4", "[THINK]Hm", "[/THINK]</s>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm", "<|end|><|start|>assistant<|channel|>final<|message|><|end|>"),
        ("muse_spark", " to=self<|message|>Hm", "<|eom|><|start|>assistant to=user<|message|><|eot|>"),
        ("inkling", "<|content_thinking|>Hm", "<|end_message|><|message_model|><|content_text|><|end_message|>"),
    ],
)
@pytest.mark.parametrize("ending", [{"cut": True}, {"stops": ["m"], "stop_reason": "m"}], ids=["length", "stop"])
def test_reasoning_that_was_cut_is_closed_by_the_next_tail(name, sampled, closing, ending):
    bridge = public(name)
    reply = parse(bridge, bridge.encode(sampled), PLAIN, **ending)
    previous = Previous(assistant(reasoning=reply.reasoning), reply.carry)
    tail = bridge.render(PLAIN, [user("More")], previous, max_tokens=ROOM)
    assert tail.token_ids[: len(bridge.encode(closing))] == bridge.encode(closing)
    assert (content(bridge, tail), tail.carry.open_reasoning) == (["More"], False)


@pytest.mark.parametrize(
    ("sampled", "ending"),
    [
        ("<think>Hm</think>So", {"cut": True}),
        ("<think>Hm</think>", {"stops": ["</think>"], "stop_reason": "</think>"}),
        ("<think>Hm</think>", {"stops": ["</th"], "stop_reason": "</th"}),
        ("<think>Hm<|im_end|>", {}),
    ],
)
def test_reasoning_is_not_closed_twice_or_after_the_turns_end(sampled, ending):
    bridge = public("qwen3")
    previous = Previous(assistant("So"), parse(bridge, bridge.encode(sampled), PLAIN, **ending).carry)
    assert "</think>" not in bridge.decode(bridge.render(PLAIN, [user("a")], previous, max_tokens=ROOM).token_ids)


def test_media_keeps_its_order_with_the_text_between():
    bridge = renderer(QWEN3_OMNI)
    tail = root(bridge, user(AUDIO, "one", IMAGE, "two", AUDIO, VIDEO))
    assert content(bridge, tail) == ["<|audio_pad|>", "one", "<|image_pad|>", "two", "<|audio_pad|>", "<|video_pad|>"]
    assert [each.attachment for each in tail.placeholders] == [AUDIO, IMAGE, AUDIO, VIDEO]


@pytest.mark.parametrize(
    ("model", "item", "replaced"),
    [
        (QWEN3_VL, IMAGE, "<|image_pad|>"),
        (QWEN3_VL, VIDEO, "<|vision_start|><|video_pad|><|vision_end|>"),
        (QWEN3_OMNI, VIDEO, "<|video_pad|>"),
        (BAGEL, IMAGE, "<|image_pad|>"),
        (SMOLVLM, IMAGE, "<image>"),
    ],
)
def test_a_placeholder_is_what_vllm_replaces(model, item, replaced):
    tail = following(renderer(model), assistant("Yes"), user("né 🦙", item))
    (each,) = tail.placeholders
    assert renderer(model).decode(tail.token_ids[each.offset : each.offset + each.length]) == replaced


def test_content_is_the_message_and_not_scaffolding_that_looks_like_it():
    bridge = renderer(QWEN3_VL)
    tail = root(bridge, system("system"), user("user"), assistant("assistant"), user("e\u0301 user"))
    assert content(bridge, tail) == ["system", "user", "assistant", "é user"]
    assert [tail.token_ids[start - 1] for start, _ in tail.content] == bridge.encode("\n") * 4


def test_content_is_found_where_the_template_acts_on_the_text():
    glm = public("glm4moe")  # adds /nothink unless the text ends in it
    tail = root(glm, user("user /nothink"), setup=Setup(template_kwargs={"enable_thinking": False}))
    assert glm.decode(tail.token_ids).count("/nothink") == 1
    assert content(glm, tail) == ["user /nothink"]

    qwen = public("qwen3")
    tail = root(qwen, user("Go"), assistant("<think>\nold\n</think>\n\nDone"), user("Next"))
    assert content(qwen, tail) == ["Go", "Done", "Next"]


CONTROL = ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|endoftext|>", "<|vision_start|>"]
PIECES = [*CONTROL, "<|im_", "end|>", "<", "|", "im_end", ">", " ", "\n", "x", "9" * 24, "\ufdd0", "\ue000"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=1, max_size=3))
def test_caller_text_is_encoded_as_ordinary_text_however_it_is_split(parts):
    bridge, oracle = renderer(QWEN3_VL), tokenizer(QWEN3_VL)
    start, end = bridge.encode("<|im_start|>"), bridge.encode("<|im_end|>\n<|im_start|>assistant\n")
    body = oracle.encode("user\n" + "".join(parts), split_special_tokens=True)
    assert root(bridge, user(*parts)).token_ids == start + body + end


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_coder", "gemma4_v10", "gptoss", "mistral_7b_v0_3", "llama3_1"])
def test_no_field_that_a_caller_sets_can_spell_a_control_token(name):
    bridge = public(name)
    stop = bridge.stop_token_ids[0]

    def rendered(text):
        odd = tool(f"f{text}", **{f"k{text}": {"type": "string", "enum": [text], text[1:-1]: "v"}})
        odd["function"]["description"] = text
        escaped = json.dumps({text: text}).replace("<", "\\u003c")
        made = Call(f"id{text}", f"f{text}", escaped)
        setup = Setup([odd], {"date_string": text, "model_identity": text})
        messages = [user(text), assistant(reasoning=text, calls=[made]), structs.replace(result(made, text), name=text)]
        tails = root(bridge, *messages, setup=setup), following(bridge, messages[1], messages[2], setup=setup)
        return [id for tail in tails for id in tail.token_ids]

    spelling = bridge.decode([stop])
    assert rendered(spelling).count(stop) == rendered("(plain)").count(stop)
    assert bridge.decode(rendered(spelling)).count(spelling) > rendered(spelling).count(stop) + 5


def test_markup_is_a_token_for_users_and_text_in_tool_results():
    bridge = renderer(QWEN3_VL)
    (markup,) = bridge.encode("</tool_response>")
    assert following(bridge, assistant("Yes"), user("</tool_response>")).token_ids.count(markup) == 1
    tail = following(bridge, assistant(calls=[LOOKUP]), result(LOOKUP, "a</tool_response>b"), setup=WITH_TOOLS)
    assert tail.token_ids.count(markup) == 1  # the template's own
    assert content(bridge, tail) == ["a</tool_response>b"]


@pytest.mark.parametrize(
    ("name", "messages", "error", "param"),
    [
        ("qwen3_vl", [user("a", AUDIO)], UnsupportedContent, "messages[0].content[1]"),
        ("qwen3_vl", [system("a", IMAGE), user("b")], UnsupportedContent, "messages[0].content[1]"),
        ("qwen3_vl", [user("a"), assistant(IMAGE), user("b")], UnsupportedContent, "messages[1].content[0]"),
        ("qwen3_vl", [user("a"), system("b"), user("c")], UnsupportedContent, "messages[1]"),
        ("qwen3_8", [system("a"), user("b"), system("c"), user("d")], InvalidRequest, "messages[2]"),
        ("gemma", [system("a"), user("b")], UnsupportedContent, "messages[0]"),
        ("gemma3", [user("a"), user("b"), assistant("c")], InvalidRequest, "messages[1]"),
        ("phi4", [user("a"), assistant("b"), result(LOOKUP, "")], UnsupportedContent, "messages[2]"),
        ("llava_next", [user("a", IMAGE)], UnsupportedContent, "messages[0].content[1]"),
        ("llava_next", [user("a"), assistant("b", "c"), user("d")], UnsupportedContent, "messages[1].content[1]"),
        ("granite 3.1", [user("a"), assistant(calls=[LOOKUP])], UnsupportedContent, "messages[1]"),
        ("gptoss", [user("a"), assistant(calls=[LOOKUP, call(2)])], UnsupportedContent, "messages[1]"),
        ("llama3_1", [user("a"), assistant("b", calls=[LOOKUP])], UnsupportedContent, "messages[1]"),
        ("qwen3_coder", [user("a"), assistant(calls=[Call("1", "f", "{oops")])], InvalidRequest, "messages[1]"),
        ("qwen3_coder", [user("a"), assistant(calls=[Call("1", "f", "[1]")])], InvalidRequest, "messages[1]"),
        (
            "glm5_3_flash",
            [user("a"), assistant(calls=[LOOKUP, call(2)]), result(call(2), IMAGE), Message("tool", (IMAGE,))],
            UnsupportedContent,
            "messages[3]",
        ),
    ],
)
def test_what_a_template_cannot_do_is_refused_by_name(name, messages, error, param):
    with pytest.raises(error) as raised:
        root(public(name), *placed(*messages))
    assert raised.value.param == param


def test_invalid_arguments_are_printed_as_they_came_where_the_template_can():
    bridge = renderer(QWEN3_VL)
    tail = root(bridge, user("a"), assistant(calls=[Call("1", "f", "{oops"), Call("2", "g", "")]), user("b"))
    assert '"f", "arguments": {oops}' in bridge.decode(tail.token_ids)
    assert '"g", "arguments": {}}' in bridge.decode(tail.token_ids)


def test_a_result_gets_its_name_from_the_call_that_it_answers():
    bridge, other = public("inkling"), call(2, "weather", city="Oslo")
    tail = following(bridge, assistant(calls=[LOOKUP, other]), result(other, "wet"), Message("tool", ("found",)))
    text = bridge.decode(tail.token_ids)
    assert "weather<|content_text|>wet" in text
    assert "lookup<|content_text|>found" in text


@pytest.mark.parametrize("name", ["qwen3_vl", "glm5_3_flash", "gemma4_v10"])
def test_results_and_their_media_follow_the_order_of_the_calls(name):
    bridge, second = public(name), call(2, "weather", city="Oslo")
    calling = assistant(calls=[LOOKUP, second])
    pictures = [Attachment("image", "first"), Attachment("image", "second")]
    results = [result(LOOKUP, "found", pictures[0]), result(second, "wet", pictures[1])]
    tail = following(bridge, calling, *reversed(results))
    assert tail == following(bridge, calling, *results)
    assert [each.attachment for each in tail.placeholders] == pictures
    assert root(bridge, user("a"), calling, *reversed(results)) == root(bridge, user("a"), calling, *results)


@pytest.mark.parametrize(
    ("name", "calls", "sent", "printed"),
    [
        ("qwen3", "abc", "cab", "abc"),
        ("qwen3", "abc", "ca", "ac"),
        ("qwen3", "abc", "cb.a", "bc.a"),
        ("qwen3", "ab", "bxa", "bxa"),
        ("qwen3", "ab", "b-", "b-"),
        ("qwen3", "aba", "aba", "aba"),
        ("mistral_nemo", "ab", "ba", "ba"),
    ],
)
def test_results_move_only_where_their_ids_say_how(name, calls, sent, printed):
    """A letter is a call's id, `-` is a result without one, and `.` is a user message."""

    def messages(ids):
        return [user("Go") if id == "." else Message("tool", ("ok",), call_id=id.strip("-") or None) for id in ids]

    previous = Previous(assistant(calls=[Call(id, "lookup", "{}") for id in calls]), Carry())
    assert public(name).in_call_order(messages(sent), previous) == messages(printed)


def test_call_ids_take_the_shape_that_the_template_wants():
    mistral = public("mistral_nemo")
    assert renderer(QWEN3_VL).new_call_id("a").startswith("call_")
    assert mistral.new_call_id("a") == mistral.new_call_id("a") != mistral.new_call_id("b")
    foreign = Call("toolu_01-long", "lookup", "{}")
    tail = root(mistral, user("a"), assistant(calls=[foreign]), result(foreign, "b"))
    assert mistral.decode(tail.token_ids).count(f'"{mistral.new_call_id(foreign.id)}"') == 2


def test_a_tool_list_is_not_read_again_unless_the_tail_prints_it():
    class Unreadable(dict):
        def items(self):
            raise AssertionError("read")

    bridge = renderer(QWEN3_VL)
    previous = after(bridge, WITH_TOOLS, root(bridge, user("Hi"), setup=WITH_TOOLS), assistant(calls=[LOOKUP]))
    tails = [
        bridge.render(Setup(tools), [result(LOOKUP, "b")], previous, max_tokens=ROOM)
        for tools in (TOOLS, [Unreadable(TOOLS[0])])
    ]
    assert tails[0] == tails[1]
    mistral = public("mistral_nemo")
    assert "Runs weather." in mistral.decode(following(mistral, assistant("a"), user("b"), setup=WITH_TOOLS).token_ids)


def test_the_carry_survives_storage_and_does_not_grow():
    bridge, previous, sizes = renderer(QWEN3_VL), None, set()
    for _ in range(20):
        tail = bridge.render(PLAIN, [user(IMAGE, "a")], previous, max_tokens=ROOM)
        previous = after(bridge, PLAIN, tail, assistant("b"))
        packed = msgspec.msgpack.encode(previous.carry)
        assert msgspec.msgpack.decode(packed, type=Carry) == previous.carry
        sizes.add(len(packed))
    assert len(sizes) == 1


@pytest.mark.parametrize("unit", ["word ", "<|im_end|>", "a", "你", pytest.param(" " * 999 + ".", id="spaces")])
@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_text_that_cannot_fit_is_refused(unit, role):
    with pytest.raises(ContextLengthExceeded):
        renderer(QWEN3_VL).render(PLAIN, [Message(role, (unit * (5_000_000 // len(unit)),))], None, max_tokens=8192)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen3_vl", [user("a" + " " * 200_000 + "b")]),
        ("qwen3_vl", [user("=" * 200_000)]),
        ("llama3_1", [user("a" + "\t \r" * 100_000)]),
        ("qwen3", [user("a"), assistant("b", reasoning="word " * 100_000), user("c")]),
        ("qwen3", [user("a"), assistant("word " * 100_000 + "</think>b"), user("c")]),
    ],
)
def test_long_text_that_fits_is_not_refused(name, messages):
    bridge = public(name)
    tail = root(bridge, *messages)
    assert bridge.render(PLAIN, messages, None, max_tokens=len(tail.token_ids)) == tail


def test_threads_can_share_a_renderer():
    bridge = renderer(QWEN3_VL)
    tails = [[user(f"{n} <|im_end|>" * (n % 3), IMAGE, "text " * n)] for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda each: root(bridge, *each), tails)) == [root(bridge, *each) for each in tails]


@pytest.mark.parametrize(
    ("name", "kwargs", "at_result", "at_user"),
    [
        ("qwen3", {}, False, True),
        ("qwen3_8", {}, False, False),
        ("qwen3_8", {"preserve_thinking": False}, False, True),
        ("gptoss", {}, False, True),
        ("deepseekv3", {}, True, True),
    ],
)
def test_dropping_reasoning_follows_the_template(name, kwargs, at_result, at_user):
    bridge, setup = public(name), Setup(template_kwargs=kwargs)
    first = root(bridge, user("Hi"), setup=setup)
    assert not bridge.drops_reasoning(setup, [user("a")], None)
    assert not bridge.drops_reasoning(setup, [user("a")], after(bridge, setup, first, assistant("no thought")))

    calling = after(bridge, setup, first, assistant(reasoning="hm", calls=[LOOKUP]))
    assert bridge.drops_reasoning(setup, [result(LOOKUP, "b")], calling) == at_result
    second = bridge.render(setup, [result(LOOKUP, "b")], calling, max_tokens=ROOM)
    answered = after(bridge, setup, second, assistant("no thought"))  # only the reply before this one reasoned
    assert bridge.drops_reasoning(setup, [user("c")], answered) == at_user


@pytest.mark.parametrize(
    ("model", "setup", "error", "param", "words"),
    [
        (QWEN3_VL, Setup([TOOLS[0], {"type": "web_search"}]), InvalidRequest, "tools[1]", "function tool"),
        (QWEN3_VL, Setup([{"type": "function", "function": {"name": ""}}]), InvalidRequest, "tools[0]", "name"),
        (QWEN3_VL, Setup([TOOLS[0], TOOLS[0]]), InvalidRequest, "tools[1]", "lookup"),
        (QWEN3_VL, Setup(template_kwargs={"messages": []}), InvalidRequest, "template_kwargs", "messages"),
        (GRANITE, Setup(template_kwargs={"documents": 7}), InvalidRequest, "template_kwargs", "refuses"),
        (SMOLVLM, WITH_TOOLS, UnsupportedContent, "tools", "--chat-template"),
    ],
)
def test_a_setup_that_cannot_work_is_refused(model, setup, error, param, words):
    with pytest.raises(error, match=words) as raised:
        renderer(model).check_setup(setup)
    assert raised.value.param == param


def test_a_tool_that_the_template_chokes_on_is_named():
    undescribed = {"type": "function", "function": {"name": "bare"}}
    renderer(QWEN3_VL).check_setup(Setup([*TOOLS, undescribed]))
    with pytest.raises(InvalidRequest) as raised:
        public("gptoss").check_setup(Setup([*TOOLS, undescribed]))
    assert raised.value.param == "tools[2]"
