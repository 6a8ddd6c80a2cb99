"""A prefill on every public template."""

import pytest

from tests.render import checkpoints, conformance
from tests.render.chats import ROOM, assistant, openai_form, user
from turnbridge.chat import Setup
from turnbridge.errors import UnsupportedContent

QUESTION = user("What colour is the sky?")


def continued(renderer, prefill, sampled):
    """The text of the prompt's end, and the reasoning and content that `sampled` then adds."""
    tail = renderer.render_prefill(Setup(), [QUESTION, prefill], None, max_tokens=ROOM)
    parser = renderer.parser(Setup(), tail, ())
    parser.resume(tail.token_ids[len(tail.token_ids) - tail.num_prefilled :])
    parser.forget(prefill)
    parser.feed(renderer.encode(f"x{sampled}")[len(renderer.encode("x")) :] + renderer.stop_token_ids[:1])
    reply, _ = parser.finish(None, cut=False)
    return tail, (reply.reasoning, reply.content)


@pytest.mark.parametrize("name", conformance.names())
def test_a_prefill_is_what_transformers_renders(name):
    renderer, tokenizer = conformance.public(name), checkpoints.tokenizer(conformance.model(name))
    tail, reply = continued(renderer, assistant("The sky is"), " blue.")
    assert reply == (None, " blue.")

    def rendered(form):
        try:
            messages = openai_form([QUESTION, assistant("The sky is")], form)
            return renderer.encode(tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False))
        except Exception:
            return None

    assert tail.token_ids in map(rendered, ("natural", "lists"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseekv4_1_flash"])
def test_a_prefill_may_end_inside_reasoning(name):
    renderer = conformance.public(name)
    tail, reply = continued(renderer, assistant(reasoning="Let me"), " see.")
    assert (renderer.decode(tail.token_ids)[-6:], reply) == ("Let me", (" see.", ""))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_vl"])
def test_reasoning_that_is_open_in_inline_tags_is_opened_once(name):
    renderer = conformance.public(name)
    tail, reply = continued(renderer, assistant("<think>\nLet me"), " see.\n</think>\n\nBlue.")
    assert (renderer.decode(tail.token_ids).count("<think>"), reply) == (1, (" see.", "Blue."))


def test_reasoning_that_the_template_would_drop_is_refused():
    with pytest.raises(UnsupportedContent, match="drop this prefill"):
        continued(conformance.public("gptoss"), assistant(reasoning="Let me"), " see.")
