"""Which stored turn a history continues."""

import pytest
from msgspec import structs

from turnbridge.chat import Attachment, Call, Message, Setup, join_messages
from turnbridge.history.digests import digest_messages, digest_setup
from turnbridge.history.match import History, match_history
from turnbridge.rollout.tree import Node, Tree
from turnbridge.wire.tokens import Fork

ROOT = History.of_setup(digest_setup(Setup()))


def no_inline_reasoning(text):
    return None, text


def user(*parts):
    return Message("user", parts)


def reply(text="", reasoning=None, call=None, turn_id=None):
    return Message("assistant", (text,), reasoning, (Call(call, "look", "{}"),) if call else (), turn_id=turn_id)


def node(id, parent, *messages, delivered=True):
    digests = digest_messages(messages, (), no_inline_reasoning)
    is_joined = messages[-2].role == "assistant"
    (joined,) = digest_messages([join_messages(messages[-2:])], (), no_inline_reasoning) if is_joined else [None]
    return Node(
        id=id,
        parent=parent,
        position=b"",
        digests=digests if parent else ROOT.digests + digests,
        joined=joined,
        call_ids=tuple(call.id for call in messages[-1].calls),
        fork=None,
        key=None,
        fingerprint=None,
        delivered=delivered,
    )


def match(nodes, *messages, excluded=()):
    return match_history(Tree(nodes), ROOT.extended(messages, no_inline_reasoning, []), excluded)


Q, R, S = user("q"), user("r"), user("s")
A, B = reply("a", "because"), reply("b")
LINE = [node("1", None, Q, A), node("2", "1", R, B)]


@pytest.mark.parametrize(
    ("sent", "parent", "num_matched", "fork"),
    [
        ([Q], None, 0, None),
        ([Q, A, R], "1", 3, None),
        ([Q, reply("a"), R, B, S], "2", 5, None),
        ([Q, A, R, B], "1", 3, Fork("reply_inserted", 3, "2")),
        ([Q, A, S], "1", 3, Fork("message_changed", 2, "2")),
        ([Q, A, user("r", Attachment("image", "h"))], "1", 3, Fork("media_changed", 2, "2")),
        ([Q, A, R, B, S, A, S], "2", 5, Fork("reply_inserted", 5, None)),
        ([Q, reply("c"), R], None, 0, Fork("reply_changed", 1, "1")),
        ([Q, reply("a", "why not"), R], None, 0, Fork("reasoning_changed", 1, "1")),
        ([Q, reply("a", call="x"), R], None, 0, Fork("tool_call_changed", 1, "1")),
        ([Message("system", ("Hush.",)), Q], None, 0, Fork("system_changed", 0, "1")),
    ],
)
def test_a_history_against_one_branch(sent, parent, num_matched, fork):
    assert structs.astuple(match(LINE, *sent))[:4] == (parent, num_matched, fork, ())


TWINS = [
    node("old", None, Q, reply("", "one", "c1")),
    node("new", None, Q, reply("", "two", "c2")),
    node("unseen", None, Q, reply("", "three", "c3"), delivered=False),
]


@pytest.mark.parametrize(
    ("resent", "parent", "others"),
    [
        (reply(call="c1"), "old", ()),
        (reply(call="c2"), "new", ()),
        (reply(call="c3"), "unseen", ()),
        (reply(call="x", turn_id="old"), "old", ()),
        (reply("", "one", "c2"), "old", ()),
        (reply(call="x"), "new", ("old",)),
        (reply(call="x", turn_id="turn of another rollout"), "new", ("old",)),
    ],
)
def test_twins_are_told_apart_by_what_the_history_names(resent, parent, others):
    found = match(TWINS, Q, resent, R)
    assert (found.parent, found.other_parents) == (parent, others)


def test_a_history_that_names_an_excluded_turn_does_not_get_its_twin():
    assert match(TWINS, Q, reply(call="c2"), R, excluded={"new"}).parent is None
    assert match(TWINS, Q, reply(call="c1"), R, excluded={"new"}).parent == "old"


def test_a_named_twin_decides_the_turns_after_it_and_before_it():
    nodes = [*TWINS, node("old2", "old", R, reply("b", call="d1")), node("new2", "new", R, reply("b", call="d2"))]
    assert match(nodes, Q, reply(call="c1"), R, reply("b", call="x"), S).parent == "old2"
    assert match(nodes, Q, reply(call="x"), R, reply("b", call="d1"), S).parent == "old2"


def test_a_reply_may_come_back_joined_to_the_assistant_message_before_it():
    nodes = [node("1", None, Q, reply("Well, "), reply("yes.")), node("2", "1", R, B)]
    for middle in ([reply("Well, "), reply("yes.")], [reply("Well, yes.")]):
        assert match(nodes, Q, *middle, R, B, S).parent == "2"
        assert match(nodes, Q, *middle, S).fork == Fork("message_changed", 3, "2")
    assert match(nodes, Q, reply("Well, yes.")).parent is None


def test_an_excluded_turn_is_not_continued():
    assert structs.astuple(match(LINE, Q, A, R, B, S, excluded={"2"}))[:4] == (
        "1",
        3,
        Fork("reply_inserted", 3, None),
        (),
    )
