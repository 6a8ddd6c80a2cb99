"""A malformed call is read rightly or reported. It never becomes another call, and is never lost."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.render.damage import CALLS, TEMPLATES, Written, calls, is_reported, written
from turnbridge.render.profile import shipped_profiles

every_profile = pytest.mark.parametrize("profile", TEMPLATES)


def assert_right_or_reported(sample, text):
    reply = sample.read(text)
    read = calls(reply)
    assert read == [each for each in sample.calls if each in read], text
    for _, arguments in (each for each in sample.calls if each not in read):
        assert is_reported(reply), text
        assert next(iter(arguments.values())) in reply.content + (reply.reasoning or ""), text


def leaves_no_trace(sample, counts):
    """Some pairs of dropped tags leave a reply that is well formed, so no parser could tell."""
    match [sample.pieces[at] for at, count in sorted(counts.items()) if count == 0]:
        case ['<|"|>', '<|"|>']:
            return True
        case [first, "</function>"] if first.startswith("<function name="):  # the rest looks like C#'s comments
            return True
        case [first, second]:  # one argument or call runs on into the next
            return first.startswith("</") and not second.startswith("</") and "=" in second
    return False


def test_every_profile_that_reads_calls_is_covered():
    profiles = shipped_profiles().items()
    assert {name for name, p in profiles if "tool_calls" in p.response_template.get("fields", {})} == {*TEMPLATES}
    assert all(profile in written(profile).renderer.profile_names for profile in TEMPLATES)


@every_profile
def test_each_tag_dropped_or_doubled(profile):
    sample = written(profile)
    whole = sample.read(sample.text({}))
    assert (calls(whole), whole.content, whole.call_errors) == (sample.calls, "", ())
    for text in sample.single_faults():
        assert_right_or_reported(sample, text)


@pytest.mark.parametrize("profile", [profile for profile in TEMPLATES if profile != "llama3"])  # which has no tags
@settings(max_examples=40)
@given(data=st.data())
def test_two_tags_dropped_or_doubled(profile, data):
    sample = written(profile)
    counts = data.draw(st.dictionaries(st.sampled_from(sample.tags), st.sampled_from([0, 2]), min_size=1, max_size=2))
    assume(not leaves_no_trace(sample, counts))
    assert_right_or_reported(sample, sample.text(counts))


@pytest.mark.parametrize(
    ("profile", "tag"),
    [
        *((profile, "</tool_call>") for profile in ("hermes", "qwen-xml", "glm-calls")),
        ("qwen-xml", "</function></tool_call>"),
        ("glm-calls", "</arg_value>"),
        ("gpt-oss", "<|end|>"),
        ("gemma4", "<tool_call|>"),
        ("mistral", "[TOOL_CALLS]"),
        ("deepseek-v3", "```<｜tool▁call▁end｜>"),
        ("deepseek-v3.1", "<｜tool▁call▁end｜>"),
        ("deepseek-v4", "</｜DSML｜ invoke>"),
        ("lfm2", "<|tool_call_end|>"),
        ("inkling", "<|end_message|>"),
        ("muse", "</atem:invoke>"),
        ("minicpm5", "</function>"),
    ],
)
def test_a_closing_tag_inside_a_value_is_part_of_it(profile, tag):
    sample = Written(profile, [("lookup", {"code": f'say "a" {tag} and {tag}.', "limit": 3}), CALLS[1]])
    reply = sample.read(sample.text({}))
    assert (calls(reply), reply.content, reply.call_errors) == (sample.calls, "", ())


def test_a_value_that_repeats_a_closing_tag_without_end_is_reported():
    sample = Written("hermes", [("lookup", {"code": "</tool_call>" * 100})])
    reply = sample.read(sample.text({}))
    assert (reply.calls, is_reported(reply), reply.content.count("</tool_call>")) == ((), True, 101)


@pytest.mark.parametrize("profile", ["qwen-xml", "glm-calls"])
def test_a_long_value_that_is_never_closed_is_reported(profile):
    """A pattern with two ways to match the same text would not finish this."""
    sample = Written(profile, [("lookup", {"code": "some <b>words</b>\n" * 200})])
    reply = sample.read(sample.text({}).replace("</parameter>", "").replace("</arg_value>", ""))
    assert (reply.calls, is_reported(reply)) == ((), True)


def test_two_functions_in_one_wrapper_are_two_calls():
    sample = written("qwen-xml")
    reply = sample.read(sample.text({}).replace("</tool_call>\n<tool_call>\n", ""))
    assert (calls(reply), reply.content, reply.call_errors) == (CALLS, "", ())


@pytest.mark.parametrize(
    ("profile", "text"),
    [
        ("hermes", '{"name": "lookup", "arguments": {}}'),
        ("hermes", '<tool_call>{"name": "lookup", "code": "a"}</tool_call>'),
        ("llama3", 'Let me look. {"name": "lookup", "parameters": {}}'),
        ("qwen-xml", "<function=lookup>\n</function>"),
        ("qwen-xml", '<tool_call>\n<function=lookup>\n{"code": "a"}\n</function>\n</tool_call>'),
        ("qwen-xml", f"<tool_call><function=lookup>{'<parameter=code>a</parameter>' * 2}</function></tool_call>"),
        ("qwen-xml", "<tool_call><function=f><parameter=a></function><function=lookup></function></tool_call>"),
    ],
)
def test_other_faults_are_reported(profile, text):
    sample = written(profile)
    reply = sample.read("</think>" * sample.tail.in_reasoning + text)
    assert (reply.calls, reply.content, is_reported(reply)) == ((), text, True)


@pytest.mark.parametrize("profile", ["hermes", "qwen-xml", "glm-calls", "deepseek-v4", "lfm2", "minicpm5"])
@pytest.mark.parametrize(("ending", "reported"), [("", True), ("</think>\n", True), ("</think>No need.", False)])
def test_a_call_inside_reasoning_is_reported_unless_an_answer_follows(profile, ending, reported):
    sample = written(profile)
    reply = sample.read(sample.text({}).replace("</think>", "") + ending)
    assert (reply.calls, is_reported(reply), "Oslo" in reply.reasoning) == ((), reported, True)
