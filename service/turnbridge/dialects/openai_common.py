"""What OpenAI's two dialects share."""

from typing import Any, Literal

from msgspec import Struct

from turnbridge.dialects.base import VLLM_IGNORED, VLLM_REFUSED, Request, Stop, Stops, error_detail
from turnbridge.dialects.fields import Unsupported, need, unsupported
from turnbridge.errors import BridgeError
from turnbridge.wire.sampling import Int32, StructuredOutputs

IGNORED = VLLM_IGNORED | {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
"""Accounts, caches and storage at OpenAI. None of them changes a reply."""

REFUSED = VLLM_REFUSED | {
    "moderation": Unsupported("there is no moderation model"),
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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


class OpenAIRequest(Request, frozen=True, kw_only=True):
    parallel_tool_calls: bool = True
    stop: Stop | Stops = ()
    stop_token_ids: tuple[Int32, ...] = ()
    structured_outputs: StructuredOutputs | None = None

    def common_options(self, format: Format | None, origin: str) -> dict[str, Any]:
        """Fields of `RequestOptions`."""
        schema = format.required_schema(origin) if format else None
        if schema and self.structured_outputs:
            raise unsupported("structured_outputs", f"it cannot go with {origin}")
        return {
            "stops": (self.stop,) if isinstance(self.stop, str) else self.stop,
            "stop_token_ids": self.stop_token_ids,
            "parallel": self.parallel_tool_calls,
            "schema": schema,
            "grammar": self.structured_outputs,
        }


def openai_error(error: BridgeError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": error_detail(error, kind, "This model's maximum context length is", " exceeded.")}
