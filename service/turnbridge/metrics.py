"""Prometheus metrics. Every label's values come from a fixed set."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from turnbridge.errors import BridgeError
from turnbridge.wire.tokens import ForkReason

_SHORT = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LONG = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_RETRY_REASONS = ("abort", "paused", "unreachable", "server_error", "media_miss", "stale_weights")


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        codes = [BridgeError.code, *(error.code for error in BridgeError.__subclasses__())]
        self.turns = self._counter("turns", "Turns by outcome.", outcome=["ok", "replayed", "cancelled", *codes])
        self.errors = self._counter("errors", "Error replies on all routes.", code=codes)
        self.forks = self._counter("forks", "Stored turns that forked.", reason=list(get_args(ForkReason)))
        self.retries = self._counter("engine_retries", "Engine calls made again.", reason=list(_RETRY_REASONS))
        self.mismatches = self._counter("prefix_mismatches", "Engine prompts that did not extend the stored prefix.")
        tokens = self._counter("tokens", "Tokens of stored turns.", kind=["history", "tail", "sampled"])
        self.history_tokens, self.tail_tokens = tokens.labels("history"), tokens.labels("tail")
        self.sampled_tokens = tokens.labels("sampled")
        self.media_sent = self._counter("media_sent_bytes", "Media data sent to the engine.")
        self.media_saved = self._counter("media_saved_bytes", "Media data that a hash stood in for.")
        self.media_hits = self._counter(
            "media_cache_hits", "Engine calls that named media without data, and succeeded."
        )
        self.expired = self._counter("expired_rollouts", "Rollouts deleted by idle_ttl.")

        self.bridge_seconds = self._histogram("bridge_seconds", "A turn's time outside the engine.", _SHORT)
        self.engine_seconds = self._histogram("engine_seconds", "A turn's time waiting for the engine.", _LONG)
        self.loop_lag = self._histogram("event_loop_lag_seconds", "How late a timer fired.", _SHORT)

        self.requests = self._gauge("requests_in_flight", "Admitted requests.")
        self.request_bytes = self._gauge("request_bytes_in_flight", "Body bytes that admitted requests hold.")
        self.engine_bytes = self._gauge("engine_bytes_in_flight", "What turns hold of max_engine_bytes.")
        self.held = self._gauge("turns_held", "Turns waiting for a paused, stale or unreachable engine.")
        self.engine_up = self._gauge("engine_up", "1 while an engine is reachable and serves this vocabulary.")
        self.engines = Gauge("turnbridge_engines", "Engines by state.", ["state"], registry=self.registry)
        self.rollouts = self._gauge("stored_rollouts", "Rollouts in the store.")
        self.stored_bytes = self._gauge("stored_bytes", "Bytes of stored turns and media.")
        self.free_bytes = self._gauge("disk_free_bytes", "Free bytes on the data folder's disk.")
        self.min_free_bytes = self._gauge("disk_min_free_bytes", "The min_free_bytes setting.")
        self.cache_bytes = self._gauge("cache_bytes", "Estimated memory of cached rollouts.")

    def _counter(self, name: str, text: str, **label: list[str]) -> Counter:
        counter = Counter(f"turnbridge_{name}", text, list(label), registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)  # a series that starts at 0 lets `increase` see its first event
        return counter

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"turnbridge_{name}", text, buckets=buckets, registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"turnbridge_{name}", text, registry=self.registry)
