"""Sampled ids to a reply."""

import json
import re
from functools import cache

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.render import conformance
from tests.render.chats import ROOM, WITH_TOOLS, parse, tool, user
from tests.render.checkpoints import GRANITE, SMOLVLM, renderer
from tests.render.conformance import public
from tests.render.damage import calls
from turnbridge.chat import Setup

CALL = '<tool_call>\n{"name": "lookup", "arguments": {"code": "a"}}\n</tool_call>'
FAMILIES = [
    *("qwen3", "qwen3_8", "glm5", "gptoss", "gemma4_v10", "llama3_2", "mistral_nemo", "mistral_large_4"),
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "granite 3.1", "lfm2_2_5", "inkling", "muse_spark"),
    *conformance.OTHERS,
]


def read(bridge, text, *, stopped=True, **options):
    """Parse `text`, whole and token by token."""
    ids = bridge.encode(text) + (bridge.stop_token_ids[:1] if stopped else [])
    reply = parse(bridge, ids, **options)
    assert reply == parse(bridge, ids, sizes=[1] * len(ids), **options)
    return reply


def kinds(reply):
    return [error.kind for error in reply.call_errors]


def test_a_plain_reply_is_kept_whole():
    bridge = renderer(SMOLVLM)
    reply = read(bridge, " Red 🦙.\n", setup=Setup())
    assert (reply.content, reply.reasoning, reply.carry.stop_token) == (" Red 🦙.\n", None, bridge.stop_token_ids[0])


def test_text_on_both_sides_of_calls_is_kept():
    reply = read(public("qwen3"), f"<think>\nHm.\n</think>\n\nFirst.\n{CALL}\n{CALL}\nLast.")
    assert (reply.reasoning, reply.content) == ("Hm.", "First.\nLast.")
    assert calls(reply) == [("lookup", {"code": "a"})] * 2


def test_whitespace_after_markup_parts_two_runs_of_text():
    assert read(public("qwen3"), f"First.{CALL}\n{CALL}\n Last.").content == "First.\nLast."
    bridge = public("qwen3")
    ids = [id for piece in ("a", "<think>", "</think>", "\n", "\n", "b") for id in bridge.encode(piece)]
    assert parse(bridge, ids).content == parse(bridge, ids, sizes=[1] * 6).content == "a\n\nb"


def test_reasoning_that_the_prompt_opened_is_reasoning():
    bridge = public("qwen3_8")
    assert read(bridge, "Hm.\n</think>\n\nYes.").reasoning == "Hm."
    cut = read(bridge, "Hm, and", stopped=False, cut=True)
    assert (cut.reasoning, cut.content, cut.carry.stop_token) == ("Hm, and", "", None)
    closed = bridge.render(Setup(template_kwargs={"enable_thinking": False}), [user("<think>")], None, max_tokens=ROOM)
    assert read(bridge, "Yes.", tail=closed).content == "Yes."


def test_a_call_inside_reasoning_is_reasoning():
    reply = read(public("qwen3"), f"<think>{CALL}</think>No.")
    assert (reply.reasoning, reply.calls, reply.call_errors) == (CALL, (), ())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {"code": }\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {}}\n'),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "lookup", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "lookup", "arguments": {"limit": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "lookup", "arguments": {"code": "\\ud800"}}</tool_call>'),
        ("qwen3", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("qwen3", "<tool_call>[]</tool_call>"),
        ("qwen3_coder", "<tool_call>\nlookup()\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=lookup>\n<parameter=code>\na\n</function>\n</tool_call>"),
        ("glm4moe", "<tool_call>lookup\n<arg_key>code</arg_key>\n</tool_call>"),
        ("granite 3.1", '<|tool_call|>[{"name": "lookup"'),
        ("gemma4_v10", "<|tool_call>call:lookup{'limit':1}<tool_call|>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_stays_text_and_is_reported(name, text):
    reply = read(public(name), f"Here: {text}")
    assert (reply.content, reply.calls, kinds(reply)) == (f"Here: {text}", (), ["malformed"])


def test_a_good_call_after_a_malformed_one_counts():
    reply = read(public("qwen3"), f"<tool_call>oops</tool_call>\n{CALL}")
    assert (reply.content, len(reply.calls), kinds(reply)) == ("<tool_call>oops</tool_call>", 1, ["malformed"])


def test_a_call_to_an_unknown_tool_is_returned_and_reported():
    reply = read(public("qwen3"), CALL.replace("lookup", "launch"))
    assert (calls(reply), kinds(reply)) == ([("launch", {"code": "a"})], ["unknown_tool"])


def test_without_tools_a_call_is_content():
    reply = read(public("qwen3"), CALL, setup=Setup())
    assert (reply.content, reply.calls, reply.call_errors) == (CALL, (), ())


def test_markup_spelled_in_ordinary_tokens_is_text():
    bridge = public("qwen3")
    spelled = bridge.encode("</tool") + bridge.encode("_call>")
    before, rest = (bridge.encode(half) for half in re.split('(?<=")a(?=")', CALL))
    assert calls(parse(bridge, before + spelled + rest)) == [("lookup", {"code": "</tool_call>"})]
    reply = parse(bridge, [id for char in CALL for id in bridge.encode(char)])
    assert (reply.content, reply.calls, reply.call_errors) == (CALL, (), ())


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"enum": ["1", "2"]}, " 1", "1"),
        ({"const": "2"}, "2", "2"),
        ({"const": 2}, "2", 2),
        ({"oneOf": [{"const": "2"}, {"const": 3}]}, "2", "2"),
        ({"enum": ["true", False]}, "true", "true"),
        ({"pattern": "^[0-9]+$"}, "2", "2"),
        ({"$ref": "#/properties/number"}, "5", 5),
        ({"$ref": "#/properties/value"}, "1,2", "1,2"),
    ],
)
def test_types_follow_the_schema(schema, written, value):
    setup = Setup([tool("f", value=schema, number={"type": "integer"})])
    text = f"<tool_call>\n<function=f>\n<parameter=value>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert read(public("qwen3_coder"), text, setup=setup).calls[0].arguments == json.dumps({"value": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"anyOf": [{"properties": {"value": {"type": "string"}}}]},
        {"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"value": {"const": "2"}}}}},
    ],
)
def test_a_type_is_found_wherever_the_schema_gives_it(parameters):
    setup = Setup([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    text = "<tool_call>\n<function=f>\n<parameter=value>\n2\n</parameter>\n</function>\n</tool_call>"
    assert calls(read(public("qwen3_coder"), text, setup=setup)) == [("f", {"value": "2"})]


def call_with(parameters, keys, times=1):
    setup = Setup([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    arguments = "".join(f"<parameter={key}>\n2\n</parameter>\n" for key in keys)
    text = f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>" * times
    return parse(public("qwen3_coder"), public("qwen3_coder").encode(text), setup, cut=True)


def test_references_may_be_recursive_and_deep():
    """To follow every path through these would never end."""
    levels = {str(at): {"anyOf": [{"$ref": f"#/$defs/{to}"} for to in range(at + 2)]} for at in range(60)}
    parameters = {"properties": {"value": {"$ref": "#/$defs/0"}}, "$defs": levels | {"60": {"type": "string"}}}
    assert calls(call_with(parameters, ["value"], times=200)) == [("f", {"value": "2"})] * 200


def test_the_work_on_one_replys_schemas_is_bounded():
    keys = [f"key{number}" for number in range(100)]
    huge = {"$defs": {"any": {"enum": [str(number) for number in range(20_000)]}}}
    named = huge | {"properties": {key: {"$ref": "#/$defs/any"} for key in keys}}
    assert calls(call_with(named, keys[:2], times=50)) == [("f", {"key0": "2", "key1": "2"})] * 50
    assert len(call_with(huge | {"additionalProperties": {"$ref": "#/$defs/any"}}, keys).calls) == 1
    (error,) = call_with(named, keys).call_errors
    assert (error.kind, "too large to check" in error.detail) == ("malformed", True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite 3.1", '<|tool_call|>[{"name": "lookup", "arguments": {"code": "a"}}]'),
        ("llama3_2", '<|python_tag|>{"type": "function", "name": "lookup", "parameters": {"code": "a"}}'),
        ("gptoss", '<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{"code": "a"}'),
        ("qwen3", '<tool_call>{"name": "lookup", "arguments": "{\\"code\\": \\"a\\"}"}</tool_call>'),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, text):
    reply = read(public(name), text)
    assert (calls(reply), reply.content, reply.call_errors) == ([("lookup", {"code": "a"})], "", ())


def test_a_bare_argument_name_need_not_be_a_word():
    text = '<|tool_call>call:lookup{-i:true,a.b c:[{$ref:1},2],code:<|"|>{x-y:1,"z":<|"|>, "q-r,s:":{}}<tool_call|>'
    arguments = {"-i": True, "a.b c": [{"$ref": 1}, 2], "code": '{x-y:1,"z":', "q-r,s:": {}}
    assert calls(read(public("gemma4_v10"), text)) == [("lookup", arguments)]


def test_a_json_answer_from_llama_is_not_a_call():
    assert read(public("llama3_2"), '{"name": "Ada", "age": 36}').content == '{"name": "Ada", "age": 36}'


def test_a_call_keeps_the_id_that_the_model_wrote():
    reply = read(public("mistral_nemo"), '[TOOL_CALLS][{"name": "lookup", "arguments": {}, "id": "abcDEF123"}]')
    assert reply.calls[0].id == "abcDEF123"


@pytest.mark.parametrize(
    ("text", "stops", "reason", "content"),
    [
        ("one two STOP", ["STOP"], "STOP", "one two "),
        ("one twofold", ["wo"], "wo", "one t"),
        ("one\n\n", ["\n"], "\n", "one"),
        ("a END b END", ["END"], "END", "a END b "),  # min_tokens ran past the first
        ("a END b", ["END"], None, "a END b"),
        ("a EN", ["END", "x"], None, "a EN"),
    ],
)
def test_the_engine_decides_which_stop_string_ended_the_reply(text, stops, reason, content):
    reply = read(public("qwen3"), text, stopped=False, stops=stops, stop_reason=reason, cut=reason is None)
    assert (reply.content, reply.carry.stop_token) == (content, None)


def test_a_stop_token_counts_only_at_the_end():
    bridge = public("qwen3")
    assert read(bridge, "a<|im_end|>b", stopped=False, cut=True).content == "a<|im_end|>b"
    (own,) = bridge.encode(" b")
    reply = read(bridge, "a b", stopped=False, stop_reason=own)
    assert (reply.content, reply.carry.stop_token) == ("a", None)  # the template's close is still owed


def test_a_callers_stop_can_close_a_call():
    bridge = public("qwen3")
    for reason in ("</tool_call>", *bridge.encode("</tool_call>")):
        reply = read(bridge, CALL, stopped=False, stops=["</tool_call>"], stop_reason=reason)
        assert (len(reply.calls), reply.content, reply.call_errors) == (1, "", ())


def test_text_streams_before_the_end():
    bridge = public("qwen3")
    parser = bridge.parser(WITH_TOOLS, bridge.render(Setup(), [user("Hi")], None, max_tokens=ROOM), ["STOP"])
    deltas = [parser.feed([id]) for id in bridge.encode("<think>one two</think>three four five")]
    assert [delta.reasoning_content for delta in deltas if delta.reasoning_content] == ["one", " two"]
    assert [delta.content for delta in deltas if delta.content] == ["three", " four"]


def test_a_long_stream_adds_up():
    assert read(public("qwen3"), "<think>" + "so, " * 400 + "</think>" + "and, " * 400).content == "and, " * 400


def test_broken_characters_and_ids_beyond_the_vocabulary_are_survived():
    bridge = public("qwen3")
    half = bridge.encode("🦙")[:1] if len(bridge.encode("🦙")) > 1 else bridge.encode("𐍈")[:1]
    ids = [*bridge.encode("a"), bridge.vocab_size + 5, *half]
    assert parse(bridge, ids, cut=True).content == bridge.decode(ids) == "".join(bridge.pieces(ids)) == "a\ufffd"
    assert parse(bridge, []).content == ""


@cache
def fragments(name):
    """Runs of ids that make up the family's replies, and some that break them."""
    subject = conformance.Subject(name)
    words = [" ", "\n", "text", "END", "EN", "🦙", "{", "}", "[", "]", '{"code": "a"}', "lookup", "assistant", "final"]
    words += ['{"name": "lookup", "parameters": {}}', "analysis", " to=lookup", " to=self", "thought\n", "call:lookup"]
    words += ["<function=lookup>", "</function>", "<parameter=code>", "</parameter>", "\n```json", "```", "function"]
    added = [token.content for token in subject.tokenizer.added_tokens_decoder.values()]
    runs = [subject.ids(each) for each in words + added[-26:]]
    return runs + [run[:1] for run in runs if len(run) > 1] + [[subject.renderer.vocab_size + 1]]


@settings(max_examples=300)
@given(st.data(), st.sampled_from(FAMILIES), st.sampled_from([None, "END", "\n", "last"]), st.booleans())
def test_any_ids_parse_the_same_however_they_are_split(data, name, reason, with_tools):
    ids = [id for run in data.draw(st.lists(st.sampled_from(fragments(name)), max_size=14)) for id in run]
    options = {
        "setup": WITH_TOOLS if with_tools else Setup(),
        "stops": ["END", "\n"] if reason else [],
        "stop_reason": ids[-1] if reason == "last" and ids else reason,
    }
    whole = parse(public(name), ids, **options)
    assert whole == parse(public(name), ids, sizes=[1] * len(ids), **options)
    assert whole == parse(public(name), ids, sizes=data.draw(st.lists(st.integers(0, 5))), **options)
    assert msgspec.json.decode(msgspec.json.encode(whole), type=type(whole)) == whole


@pytest.mark.parametrize(
    ("name", "text", "split"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("qwen3", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("qwen3", "<think>Hm, and", ("Hm, and", "")),
        ("qwen3", "<think>\n\n</think>\n\nYes.", (None, "Yes.")),
        ("qwen3", "Use <think> and </think>.", (None, "Use <think> and </think>.")),
        ("qwen3", " Yes. ", (None, " Yes. ")),
        ("mistral_large_4", "[THINK]Hm.[/THINK]Yes.", ("Hm.", "Yes.")),
        ("mistral_large_4", "<think>Hm.</think>Yes.", ("Hm.", "Yes.")),
    ],
)
def test_inline_reasoning_is_split_off(name, text, split):
    assert public(name).split_reasoning(text) == split


def test_call_openers_are_single_tokens():
    assert public("qwen3").call_openers == ["<tool_call>"]
    assert renderer(GRANITE).call_openers == ["<|tool_call|>"]
    assert renderer(SMOLVLM).call_openers == []
