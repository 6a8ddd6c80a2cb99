"""The failures that a caller can be told about. Each class is one `code` of the public contract."""

from typing import ClassVar


class BridgeError(Exception):
    """A refusal. `param` points at the input that caused it, as in `messages[2].content[1]`."""

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    retryable: ClassVar[bool] = False

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(BridgeError):
    code, status = "invalid_request", 400


class InvalidMedia(BridgeError):
    code, status = "invalid_media", 400


class UnsupportedContent(BridgeError):
    code, status = "unsupported_content", 400


class ContextLengthExceeded(BridgeError):
    code, status = "context_length_exceeded", 400


class Unauthorized(BridgeError):
    code, status = "unauthorized", 401


class RolloutNotFound(BridgeError):
    code, status = "rollout_not_found", 404


class TurnNotFound(BridgeError):
    code, status = "turn_not_found", 404


class MediaNotFound(BridgeError):
    code, status = "media_not_found", 404


class RouteNotFound(BridgeError):
    code, status = "route_not_found", 404


class MethodNotAllowed(BridgeError):
    code, status = "method_not_allowed", 405


class IdempotencyConflict(BridgeError):
    code, status = "idempotency_conflict", 409


class RolloutFinished(BridgeError):
    code, status = "rollout_finished", 409


class BudgetExceeded(BridgeError):
    code, status = "budget_exceeded", 409


class ModelChanged(BridgeError):
    code, status = "model_changed", 409


class TooLarge(BridgeError):
    code, status = "too_large", 413


class Overloaded(BridgeError):
    code, status, retryable = "overloaded", 429, True


class PrefixMismatch(BridgeError):
    code, status = "prefix_mismatch", 502


class EngineError(BridgeError):
    """The engine answered with something that it would answer again."""

    code, status = "engine_error", 502


class EngineGlitch(EngineError):
    """The engine failed in a way that depends on the moment or on what it sampled."""

    retryable = True


class EngineUnavailable(BridgeError):
    code, status, retryable = "engine_unavailable", 503, True


class StaleWeights(BridgeError):
    code, status, retryable = "stale_weights", 503, True


class Draining(BridgeError):
    code, status, retryable = "draining", 503, True


class StorageFull(BridgeError):
    code, status, retryable = "storage_full", 507, True


class Damaged(BridgeError):
    """Stored bytes fail their checksum, or are missing."""


class DamagedMedia(Damaged):
    """A harness's retry mends it, since the file is in the history that it sends."""

    retryable = True


class StartupError(Exception):
    """The service cannot run as configured. The message tells the operator what to change."""
