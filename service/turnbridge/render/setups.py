"""Refuse tools and template arguments that could not work, before a rollout depends on them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from turnbridge.chat import Setup
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.render.probe import USER, Abilities
from turnbridge.render.template import Template, TemplateFailure

RESERVED_KWARGS = frozenset(
    {
        *("messages", "tools", "add_generation_prompt", "bos_token", "eos_token"),
        *("chat_template", "conversations", "continue_final_message", "return_assistant_tokens_mask", "tokenize"),
        *("raise_exception", "strftime_now", "namespace", "dict", "range", "self"),
    }
)


class Parameters(Struct):
    properties: dict[str, dict[str, Any] | bool] | None = None
    required: list[str] | None = None


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Parameters | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


def check_setup(setup: Setup, template: Template, abilities: Abilities, parses_calls: bool) -> None:
    for key in setup.template_kwargs:
        if key in RESERVED_KWARGS or key in template.named_tokens:
            raise InvalidRequest(f"template_kwargs cannot set {key!r}: the renderer does.", "template_kwargs")
    _check_tools(setup.tools)
    if setup.tools and not abilities.prints_tools:
        raise UnsupportedContent(
            "The model's chat template does not print tools, so the model would never see them. "
            "Start the service with --chat-template FILE to use one that does.",
            "tools",
        )
    if setup.tools and not parses_calls:
        raise UnsupportedContent(
            "There is no parser for this model's tool calls. Start the service with --profile FILE, where FILE has a "
            "response_template with a tool_calls field: see docs/models.md.",
            "tools",
        )

    def attempt(tools: list[dict[str, Any]], param: str) -> None:
        try:
            template.render(abilities.form.entries([USER]), Setup(tools, setup.template_kwargs))
        except TemplateFailure as failure:
            for index, tool in enumerate(tools if len(tools) > 1 else []):
                attempt([tool], f"tools[{index}]")
            raise InvalidRequest(f"The model's chat template refuses {param}: {failure}", param) from failure

    if setup.template_kwargs:
        attempt([], "template_kwargs")
    if setup.tools:
        attempt(setup.tools, "tools" if len(setup.tools) > 1 else "tools[0]")


def _check_tools(tools: list[dict[str, Any]]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        try:
            name = msgspec.convert(tool, Tool).function.name
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"This is not a function tool in OpenAI's form: {error}", f"tools[{index}]") from error
        if name in names:
            raise InvalidRequest(f"Two tools are named {name!r}.", f"tools[{index}]")
        names.add(name)
