"""The conformance suite: conversations that every template must bridge exactly or rightly refuse.

`python -m tests.render.conformance` writes the table in docs/models.md.
"""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

from msgspec import structs
from transformers.models.llama4.processing_llama4 import chat_template as LLAMA4_TEMPLATE

from tests.render import checkpoints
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
    user,
    whole_text,
)
from tests.support.paths import ROOT
from turnbridge.chat import Setup
from turnbridge.errors import InvalidRequest, UnsupportedContent

DOC = ROOT / "docs/models.md"
TABLE = re.compile(r"(?<=<!-- conformance -->\n).*(?=<!-- /conformance -->)", re.DOTALL)

# The checkpoints at hand, which other tests run on vLLM.
REAL = {
    "qwen3_vl": checkpoints.QWEN3_VL,
    "smolvlm_v2": checkpoints.SMOLVLM,
    "granite 3.1": checkpoints.GRANITE,
    "Qwen3-Omni (stand-in template)": checkpoints.QWEN3_OMNI,
    "BAGEL (shipped template)": checkpoints.BAGEL,
}
# Only their tokenizers and templates are fetched.
REAL_TOKENIZERS = {"granite 4.0": "ibm-granite/granite-4.0-350m"}
# Templates that TRL does not collect. They get made tokenizers, as its own do.
OTHERS = {
    "Llama 4 (transformers' template)": ("llama4", LLAMA4_TEMPLATE),
    "Kimi K2 (stand-in template)": ("kimi", (ROOT / "scripts/cpu-engine/remote_code/kimi.jinja").read_text()),
}
KWARGS = [{}, {"enable_thinking": False, "thinking": False}, {"enable_thinking": True, "thinking": True}]
COLUMNS = ["template", "profiles", "tokenizer", "system", "results", "calls", "reasoning", "tools", "media"]


def names():
    return list(dict.fromkeys([*checkpoints.template_names(), *REAL, *REAL_TOKENIZERS, *OTHERS]))


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="turnbridge-templates-")


@cache
def model(name):
    if name in OTHERS:
        short, template = OTHERS[name]
        return checkpoints.made(Path(scratch().name, short), template, short)
    return (REAL | REAL_TOKENIZERS).get(name) or checkpoints.for_public_template(name, Path(scratch().name))


def public(name):
    return checkpoints.renderer(model(name))


class Subject:
    def __init__(self, name):
        self.renderer = checkpoints.renderer(model(name))
        self.tokenizer = checkpoints.tokenizer(model(name))
        self.prints_tools = bool(whole_text(self.tokenizer, WITH_TOOLS, [user("Hi")], ["weather"]))
        self.tools = TOOLS if self.prints_tools else []
        self.stops = [self.renderer.decode([id]) for id in self.renderer.stop_token_ids]
        self.stops += ["<|end|>"] if "<|return|>" in self.stops else []  # gpt-oss closes history with another token

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def as_sampled(self, reply):
        """Kimi names the tool only in the call's id."""
        if "kimi" not in self.renderer.profile_names:
            return reply
        calls = (structs.replace(each, id=f"functions.{each.name}:{at}") for at, each in enumerate(reply.calls))
        return structs.replace(reply, calls=tuple(calls))

    def plays(self, *turns, kwargs=None, cut=False):
        """Bridge `tail, reply, tail, ...`. True if each tail is exact, and False if one is rightly refused."""
        setup = Setup(self.tools, kwargs or {})
        history, previous = [], None
        for messages, reply in zip(turns[::2], [*turns[1::2], None], strict=True):
            whole = whole_text(self.tokenizer, setup, history + messages, _texts(messages))
            try:
                tail = self.renderer.render(setup, messages, previous, max_tokens=ROOM)
            except (InvalidRequest, UnsupportedContent) as error:
                assert whole is None or not self._in_place(whole, history[-1:], messages), f"needless refusal: {error}"
                return False
            assert whole is not None, "the template cannot do this, and it was not refused"
            self._check_tokens(tail, whole, previous, cut)
            self._check_spans(tail, messages)
            history += [*messages, reply]
            previous = reply and after(self.renderer, setup, tail, reply, cut)
        return True

    def _in_place(self, whole, reply, messages):
        """Whether the whole render has each part in its order, after a reply that it closes."""
        spellings = {kind: self.renderer.decode([id]) for id, kind in self.renderer.mm_token_type_id_map.items()}
        spellings[1] = "<start_of_image>" if "<start_of_image>" in whole else spellings.get(1)
        if reply and messages[0].role == "assistant":
            between = whole.partition(reply[0].text)[2].partition(messages[0].text)[0]
            if not any(stop in between for stop in self.stops):
                return False
        at = 0
        for part in (part for message in reply + messages for part in message.parts):
            text = part.strip() if isinstance(part, str) else spellings.get([0, IMAGE, VIDEO, AUDIO].index(part))
            if text is None or (at := whole.find(text, at) + 1) == 0:
                return False
        return True

    def _check_tokens(self, tail, whole, previous, cut):
        expected = self.ids(whole)
        if previous is None:
            assert tail.token_ids == expected
            return
        size = len(tail.token_ids)
        assert self.renderer.pieces(tail.token_ids) == self.renderer.pieces(expected[-size:])
        assert tail.token_ids == expected[-size:]
        # Nothing may be missing either: what comes before is the reply, with its one close if that was sampled.
        reply = previous.reply
        before = self.renderer.decode(expected[:-size])
        last_words = json.loads(reply.calls[-1].arguments)["code"] if reply.calls else reply.text
        if last_words not in whole:  # the template does not print calls
            return
        close = before.rpartition(last_words)[2]
        assert last_words in before
        if not close and self.renderer.decode(tail.token_ids[:1]) == "<|system|>":
            return  # GLM stops on the next role's token, and no token that it stops on can stand for this one
        assert sum(close.count(stop) for stop in self.stops) == (0 if cut else 1), close
        assert close.endswith(tuple(self.stops)) if not cut else reply.calls or not close, close

    def _check_spans(self, tail, messages):
        attachments = [item for message in messages for item in message.attachments]
        assert [each.attachment for each in tail.placeholders] == attachments
        assert sum(id in self.renderer.placeholder_ids for id in tail.token_ids) == len(attachments)
        covered = {at for start, end in tail.content for at in range(start, end)}
        for each in tail.placeholders:
            covered.remove(each.offset)
            covered -= set(range(each.offset, each.offset + each.length))
        content = self.renderer.decode([tail.token_ids[at] for at in sorted(covered)])
        texts = [part.strip() for message in messages for part in message.parts if isinstance(part, str)]
        for text in [*texts, *(message.reasoning for message in messages if (message.reasoning or "?") in content)]:
            assert text in content
            content = content.replace(text, "", 1)
        assert not any(char.isalnum() for char in content.replace("\\n", "")), (
            f"scaffolding marked as content: {content!r}"
        )

    def keeps_text_as_text(self, role):
        """Every control token, spelled in a message, adds none to the prompt and loses no character."""
        added = self.tokenizer.added_tokens_decoder
        control = {id for id, token in added.items() if token.special} | set(self.renderer.stop_token_ids)
        if role == "tool":
            control |= {id for id, token in added.items() if token.content in self.renderer.chat_template}
        spelled = "".join(added[id].content for id in sorted(control))
        first = call(1, code="a")

        def render(text):
            setup = Setup(self.tools)
            root = self.renderer.render(setup, [user("Hi")], None, max_tokens=ROOM)
            reply, message = (
                (assistant(calls=[first]), result(first, text)) if role == "tool" else (assistant("Yes."), user(text))
            )
            return self.renderer.render(setup, [message], after(self.renderer, setup, root, reply), max_tokens=ROOM)

        harmless, hostile = render("1 plain 2").token_ids, render(f"1 {spelled} 2").token_ids
        assert [id for id in hostile if id in control] == [id for id in harmless if id in control]
        assert self.renderer.decode(hostile) == self.renderer.decode(harmless).replace("plain", spelled)

    def reads_back(self, reply, kwargs=None):
        """Parse the template's own rendering of `reply`. None if it does not print it after its generation prompt."""
        setup = Setup(self.tools, kwargs or {})
        prompt = whole_text(self.tokenizer, setup, [user("Go on.")], ["Go on."])
        shown = [*_texts([reply]), reply.reasoning or ""]
        whole = whole_text(
            self.tokenizer, setup, [user("Go on."), self.as_sampled(reply)], shown, generation_prompt=False
        )
        if whole is None or not whole.startswith(prompt.rstrip()):
            return None
        ids = self.ids("</s>" + whole[len(prompt) if whole.startswith(prompt) else len(prompt.rstrip()) :])
        ids = ids[len(self.ids("</s>")) :]
        end = next((at for at, id in enumerate(ids) if id in self.renderer.stop_token_ids), None)
        ids = [*ids, self.renderer.stop_token_ids[0]] if end is None else ids[: end + 1]
        tail = self.renderer.render(setup, [user("Go on.")], None, max_tokens=ROOM)
        parsed = parse(self.renderer, ids, WITH_TOOLS, tail)
        assert parsed == parse(self.renderer, ids, WITH_TOOLS, tail, sizes=[1] * len(ids))
        return parsed

    def parses(self, reply):
        """Whether the reply survives rendering and parsing, under every thinking switch that prints it."""
        outcomes = [parsed for kwargs in KWARGS if (parsed := self.reads_back(reply, kwargs))]
        for parsed in outcomes:
            calls = [(each.name, json.loads(each.arguments)) for each in parsed.calls]
            assert (parsed.content.strip(), parsed.reasoning, parsed.call_errors) == (reply.text, reply.reasoning, ())
            assert calls == [(each.name, json.loads(each.arguments)) for each in reply.calls]
        return bool(outcomes)


def _texts(messages):
    texts = [part.strip() for message in messages for part in message.parts if isinstance(part, str)]
    return texts + [next(iter(json.loads(each.arguments).values())) for m in messages for each in m.calls]


def user_turns(subject):
    turns = [[user("  first ☃ ask\n")], assistant("reply one"), [user("second", "of two parts")]]
    turns += [assistant("reply two", reasoning="a thought"), [user("\nuser")]]
    for kwargs in KWARGS:
        assert subject.plays(*turns, kwargs=kwargs)
    assert subject.plays(*turns, cut=True)
    few_shot = [user("an example"), assistant("its answer", reasoning="its thought"), user("a real one")]
    assert subject.plays(few_shot, assistant("reply one"), few_shot)
    subject.plays([user("first")], assistant("reply one"), few_shot[1:])
    subject.keeps_text_as_text("user")


def system_prompts(subject):
    first = subject.plays([system("Be brief."), user("first")])
    # Mistral's older templates move the system prompt to the last user message. The bridge leaves it where it was.
    chat = [system("Rules."), user("first"), assistant("one"), user("next")]
    moved = whole_text(subject.tokenizer, Setup(), chat, ["Rules.", "first"])
    if first and moved.index("Rules.") < moved.index("first"):
        for text in ("Be brief.", "/no_think Be brief.", "/think Be brief."):
            setup = Setup(subject.tools)
            tail = subject.renderer.render(setup, [system(text), user("first")], None, max_tokens=ROOM)
            previous = after(subject.renderer, setup, tail, assistant("one"))
            ids = subject.renderer.render(setup, [user("next")], previous, max_tokens=ROOM).token_ids
            whole = [system(text), user("first"), assistant("one"), user("next")]
            assert subject.ids(whole_text(subject.tokenizer, setup, whole, ["Be brief.", "next"]))[-len(ids) :] == ids
    later = subject.plays([user("first")], assistant("reply one"), [system("New rules."), user("next")])
    return "anywhere" if first and later else "first" if first else "no"


def tool_results(subject):
    one, two, three = (call(number, code=f"code{number}") for number in (1, 2, 3))
    loop = [[user("first")], assistant(calls=[one]), [result(one, "result one")]]
    if not subject.plays(*loop):
        return "no"
    loop += [assistant(calls=[two], reasoning="a thought"), [result(two, " result two\n")]]
    loop += [assistant("reply three"), [user("next")], assistant(calls=[three]), [result(three, "in", "parts")]]
    for kwargs in KWARGS:
        assert subject.plays(*loop, kwargs=kwargs)
    assert subject.plays(*loop, cut=True)
    subject.plays(*loop[:2], [result(one, "result one"), user("and a word")])
    subject.plays(*loop[:2], [user("never mind")])
    subject.keeps_text_as_text("tool")
    both = [user("first"), assistant(calls=[one, two]), result(one, "result one"), result(two, "result two")]
    if whole_text(subject.tokenizer, Setup(subject.tools), both, ["result two"]):
        assert subject.plays(both[:1], both[1], both[2:])
    return "yes"


def written_calls(subject):
    one, two = call(1, code="code1"), call(2, "weather", city="Oslo")
    subject.plays([user("first"), assistant("some words", calls=[one]), result(one, "result one")])
    if subject.plays([user("first"), assistant(calls=[one, two]), result(one, "result one"), result(two, "result 2")]):
        return "parallel"
    return "one" if subject.plays([user("first"), assistant(calls=[one]), result(one, "result one")]) else "no"


def reasoning(subject):
    if not subject.renderer.parses_reasoning:
        return "no"
    thought = "First this.\n\nThen that."
    if subject.parses(assistant("The answer.", reasoning=thought)):
        return "proven"
    with_call = assistant(reasoning=thought, calls=[call(1, code="007")])
    return "proven" if subject.renderer.parses_calls and subject.parses(with_call) else "parsed"


def tools(subject):
    try:
        subject.renderer.check_setup(WITH_TOOLS)
        status = "yes"
    except UnsupportedContent:
        assert not (subject.prints_tools and subject.renderer.parses_calls)
        status = "no parser" if subject.prints_tools else "not printed"
    if not subject.renderer.parses_calls:
        return status
    typed = call(1, code="007", exact=True, limit=3, tags=["a", "b"])
    multiline = structs.replace(typed, arguments=json.dumps({"city": "Oslo", "code": '  if a < "b":\n    é\n'}))
    replies = [assistant(calls=[typed])]
    if "lfm2" not in subject.renderer.profile_names:  # several of its templates quote strings without escaping them
        replies.append(assistant(calls=[multiline]))
    replies += [assistant("Let me look.", calls=[typed, call(2, "weather", city="Oslo")])]
    replies += [assistant(calls=[typed, call(2, "weather", city="Oslo")])]
    replies += [
        structs.replace(reply, reasoning="A thought.") for reply in replies if subject.renderer.parses_reasoning
    ]
    proven = [subject.parses(reply) for reply in replies]
    return f"{status}, proven" if any(proven) else status


def media(subject):
    works = []
    first = call(1, code="code1")
    for item in (IMAGE, VIDEO, AUDIO):
        turns = [[user(item, "first")], assistant("reply one"), [user(item, item, "next")]]
        if not subject.plays(*turns):
            turns[0] = [user("first")]  # Llama 4 puts the tools into the first message, which must then be text
            if not subject.plays(*turns):
                continue
        assert subject.plays(*turns, kwargs={"add_vision_id": True})
        mixed = subject.plays([user("before", item)]) & subject.plays([user(item, "between", IMAGE, item, "after")])
        subject.plays([system("rules", item), user("first")])
        subject.plays([user("first"), assistant("made", item), user("next")])
        in_results = subject.plays([user("first")], assistant(calls=[first]), [result(first, "shot", item)])
        subject.plays([user("first")], assistant(calls=[first]), [result(first, item, "shot")])
        works.append(item.modality + ("" if in_results else "¹") + ("" if mixed else "²"))
    assert {each.rstrip("¹²") for each in works} == subject.renderer.modalities
    return ", ".join(works)


@cache
def row(name):
    subject = Subject(name)
    user_turns(subject)
    cells = [check(subject) for check in (system_prompts, tool_results, written_calls, reasoning, tools, media)]
    origin = "real, engine" if name in REAL else "real" if name in ("qwen3", *REAL_TOKENIZERS) else "made"
    return dict(zip(COLUMNS, [name, ", ".join(subject.renderer.profile_names), origin, *cells], strict=True))


def table():
    """Templates with the same results share a row."""
    groups = {}
    for name in names():
        groups.setdefault(tuple(row(name).values())[1:], []).append(name)
    rows = [COLUMNS, ["---"] * len(COLUMNS), *([", ".join(same), *cells] for cells, same in groups.items())]
    public = [row(name) for name in checkpoints.template_names()]
    num_results = sum(each["results"] == "yes" for each in public)
    summary = (
        f"All {len(public)} public templates bridge user turns exactly. {num_results} bridge tool results too, and "
        f"the other {len(public) - num_results} cannot render one.\n\n"
    )
    return summary + "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


if __name__ == "__main__":
    DOC.write_text(TABLE.sub(lambda _: table(), DOC.read_text()))
