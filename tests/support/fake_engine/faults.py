"""What can go wrong with one request. `after` counts the tokens that the request samples first."""

from collections.abc import Callable

import msgspec


class _Fault(msgspec.Struct, frozen=True, tag=True):
    pass


class Pass(_Fault):
    """Nothing: it lets a later fault in the queue hit a later request."""


class Status(_Fault):
    """Refuse at once. A string is the message of an error in vLLM's form, bytes are the body, and a dict is JSON."""

    status: int = 500
    body: object = "Internal server error"


class Abort(_Fault):
    """Finish with `finish_reason: "abort"`. A reply that ends sooner is left alone.

    With `after` at the length of a spoken reply, the talker is aborted once the text is whole.
    """

    after: int = 0


class Hold(_Fault):
    """Close the gate, until `release()` or an abort."""

    after: int = 0


class Drop(_Fault):
    """Cut the connection. With `after=None`, a stream's headers are not sent either."""

    after: int | None = None


class StreamError(_Fault):
    """End a stream with an error event. A whole reply becomes that error."""

    after: int = 0
    status: int = 500
    message: str = "Internal server error"


class Mutate(_Fault):
    """Call `change` on the reply's dict, to edit it in place. A stream then has the whole reply as its one chunk."""

    change: Callable[[dict], object]


# The faults that can be queued over HTTP, as in {"type": "Abort", "after": 3}.
JsonFault = Pass | Status | Abort | Hold | Drop | StreamError


class Refusal(Exception):
    """An error in vLLM's form."""

    def __init__(self, message, status=400, param=None):
        super().__init__(message)
        kinds = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}
        kind = kinds.get(status, "InternalServerError")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}
