"""Requests and replies of the policy routes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from turnbridge.wire import doc

Name = Annotated[str, Meta(min_length=1, max_length=4096)]
EngineState = Literal["ready", "updating", "stale", "mismatched", "down"]


class PolicyUpdate(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    version: Annotated[Name | int, doc("What samples will call these weights. A number stands for its text.")]
    path: Annotated[Name | None, doc("A folder on the engines' machines to load: the LoRA's, with `adapter`.")] = None
    adapter: Annotated[Name | None, doc("The LoRA for rollouts that named none.")] = None


class EngineStatus(Struct, frozen=True):
    url: str
    state: Annotated[EngineState, doc("Only a `ready` engine gets turns.")]
    version: Annotated[str | None, doc("The weights that it last reported, or was said to have.")]
    problem: Annotated[str | None, doc("What is wrong, and what to do.")]


class PolicyStatus(Struct, frozen=True):
    version: Annotated[str | None, doc("The expected version. Null until one has been set or seen.")]
    adapter: str | None
    engines: list[EngineStatus]


class Readiness(Struct, frozen=True, omit_defaults=True):
    status: Literal["ready"]
    problems: Annotated[list[str], doc("Why an engine gets no turns, or none with some modality.")] = []
