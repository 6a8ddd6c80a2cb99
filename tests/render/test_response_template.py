"""The service reads transformers' `response_template` format itself. transformers' own reader is the oracle."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from turnbridge.render.reply.response_template import read_fields

AS_JSON = {"name": "json", "args": {"allow_non_json": True}}
TAG = r"<(?P<key>\w+)(?: (?P<kind>\w))?>(?P<value>.*?)</>"
CALLS = {"content": "python-call-list"}
FIELDS = [
    ({"content": "text"}, [" a ", ""]),
    ({"content": "text", "content_args": {"strip": False}}, [" a "]),
    ({"content": "int"}, [" 7 ", "7.5"]),
    ({"content": "float"}, [" 7.5 ", "x"]),
    ({"content": "bool"}, [" True ", "1", "no"]),
    ({"content": "json"}, ['{"a": [1, null]}', "{a: 1}", ""]),
    ({"content": "json", "content_args": {"allow_non_json": True}}, [" word ", "[1]"]),
    (
        {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["<s>", "</s>"]]}},
        ['{a:<s>say "x", b:\n</s>, c :{d:[<s></s>]}}', '{a:"x,y:z"}', "{a:<s>open}"],
    ),
    ({"content": "kv-lines"}, ["a: 1:2\n\nnone\n b : x "]),
    ({"content": "kv-lines", "content_args": {"line_sep": ";", "kv_sep": "=", "value_parser": AS_JSON}}, ["a=1;b=x"]),
    ({"content": "xml-inline", "content_args": {"tag_pattern": TAG}}, ["<a> 1\n</><a>2</><b></>", ""]),
    (
        {"content": "xml-inline", "content_args": {"tag_pattern": TAG, "merge_duplicates": True}},
        ["<a>1</><b>2</><a>3</>"],
    ),
    (
        {
            "content": "xml-inline",
            "content_args": {"tag_pattern": TAG, "value_parser_by": {"group": "kind", "parsers": {"j": AS_JSON}}},
        },
        ["<a j>1</><b>1</><c s>1</>"],
    ),
    (
        {"content": "json", "transform": {"n": "{name}", "all": ["{content.a.b}", "plain", 1]}},
        ['{"a": {"b": 2}}', '{"a": 1}', "{}"],
    ),
    ({"content": "json", "transform": ["{name}", "{a}"], "transform_each": True}, ['[{"a": 1}]', "[1]", "{}", "[{}]"]),
    (
        CALLS,
        [
            " [ get-time ( from = 'it\\'s \"x\"' , a.b=[1, -2.5e3, {'k': None}], c=true), f() ] ",
            '[f(a="\\u00e9\\ud83d\\ude00\\n\t)", True=False)]',
            *["[]", "f()", "[f(1)]", "[f(a=1,)]", "[f(a=g())]", "[f(a=1, a=2)]", "[f(a='\\x41')]", "[f(a=01)]"],
            *['[{"name": "f"}]', "[f(a={b=1})]", "[f('a': 1)]", "[f(a=Nonesuch)]", "[f()] x", "[f(a=NaN)]"],
        ],
    ),
]
PIECES = ["f(", "a=", "b =", ")", "[", "]", "{", "}", ",", ":", " ", "1", "-", ".5", "e", "None", "'x'", "'", '"', "\\"]


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except (ValueError, KeyError):
        return "refused"


def assert_read_alike(field, text):
    template = {"start_anchor": "^", "fields": {"tool_calls": {"open": "<call>"} | field}}
    ours, theirs = read_fields(template)["tool_calls"], load_response_template(template).fields["tool_calls"]
    assert outcome(ours.read, text, {"name": "f"}) == outcome(process_field, text, theirs, {"name": "f"})


@pytest.mark.parametrize(("field", "text"), [(field, text) for field, texts in FIELDS for text in texts])
def test_each_kind_of_content_is_read_as_transformers_reads_it(field, text):
    assert_read_alike(field, text)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6))
def test_python_calls_are_read_and_refused_as_by_transformers(pieces):
    assert_read_alike(CALLS, f"[f(z={''.join(pieces)})]")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"content": {"opens": "<a>"}},
        {"content": {"open": ""}},
        {"content": {"open": []}},
        {"content": {"open": "<a>", "open_pattern": "<a>"}},
        {"content": {"open_pattern": "("}},
        {"content": {"open_pattern": "(?P<name>a)"}},
        {"content": {"content": "yaml"}},
        {"content": {"transform": "a {content}"}},
        {"content": {"transform_each": True}},
        {"content": {}, "thinking": {}},
    ],
)
def test_a_template_that_transformers_refuses_is_refused(fields):
    template = {"start_anchor": "^", "fields": fields}
    assert outcome(read_fields, template) == outcome(load_response_template, template) == "refused"
