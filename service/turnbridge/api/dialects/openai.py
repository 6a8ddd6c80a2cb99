"""What OpenAI's two dialects share."""

from typing import Any, Literal

from msgspec import Struct

from turnbridge.api.dialects.fields import Unsupported, need
from turnbridge.render import Renderer

IGNORED = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "cache_control"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
)
"""Accounts, caches and storage at OpenAI. None of them changes a reply."""

REFUSED = {
    "top_logprobs": Unsupported("only the sampled token's logprob is kept", (0,)),
    "moderation": Unsupported("there is no moderation model"),
    "return_token_ids": Unsupported("send include_turn for the token fields", (False,)),
}

KEEPALIVE = b": keep-alive\n\n"


class JsonSchema(Struct, frozen=True):
    schema: dict[str, Any] | None = None


class Format(JsonSchema, frozen=True, kw_only=True):
    """Chat nests the schema, and Responses does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def required_schema(self, origin: str) -> dict[str, Any] | None:
        if self.type == "json_schema":
            return need((self.json_schema or self).schema, origin, "schema") or {"type": "object"}
        return {"type": "object"} if self.type == "json_object" else None


def token_logprobs(renderer: Renderer, token_ids: list[int], logprobs: list[float]) -> list[dict[str, Any]]:
    return [
        {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob, "top_logprobs": []}
        for data, logprob in zip(renderer.token_bytes(token_ids), logprobs, strict=True)
    ]
