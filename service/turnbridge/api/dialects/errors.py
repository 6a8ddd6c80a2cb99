"""Errors in each vendor's form, with the words by which harnesses know a full context."""

from typing import Any

from turnbridge.errors import BridgeError, ContextLengthExceeded

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


def openai_error(error: BridgeError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": _detail(error, kind, "This model's maximum context length is", " exceeded.")}


def responses_error(error: BridgeError) -> dict[str, Any]:
    """The core knows a history as `messages`."""
    body = openai_error(error)
    if error.param == "messages" and not error.message.startswith("messages"):  # else it was sent, and is unknown
        body["error"]["param"] = "input"
    return body


def anthropic_error(error: BridgeError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": _detail(error, kind, "prompt is too long", ":")}


def _detail(error: BridgeError, kind: str, overflow: str, rest: str) -> dict[str, Any]:
    message = error.message
    if isinstance(error, ContextLengthExceeded) and not message.startswith(overflow):
        message = f"{overflow}{rest} {message}"
    return {"type": kind, "code": error.code, "message": message, "param": error.param}
