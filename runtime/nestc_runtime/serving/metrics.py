"""What `/metrics` reports. No label holds anything that a client sent."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nestc_runtime.serving.cache import PrefixCache

_SECONDS = tuple(0.001 * 2 ** (half / 2) for half in range(25))  # from 1 ms to 4 s
_SIZES = tuple(2**power for power in range(11))


class Metrics:
    def __init__(
        self, cache: PrefixCache, queued: Callable[[], int], step: Callable[[], int]
    ) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"nestc_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"nestc_{name}", meaning, buckets=buckets, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], int]) -> None:
            Gauge(f"nestc_{name}", meaning, registry=registry).set_function(read)

        self.rankings = counter("rankings", "Requests answered with outputs.", "cache")
        self.signals = counter("signals", "Signals, by the trigger's verdict.", "verdict")
        self.errors = counter("errors", "Requests refused or failed.", "status")
        self.prefix_tokens = counter("prefix_tokens", "Tokens whose keys and values were computed.")
        self.spills = counter("spills", "Prefixes copied from the device to host memory.")
        self.reloads = counter("reloads", "Prefixes copied back to the device.")
        self.seconds = histogram("ranking_seconds", "From a request to its outputs.", _SECONDS)
        self.batches = histogram("batch_requests", "Requests that shared one pass.", _SIZES)
        gauge("queue_requests", "Requests that wait or are being computed.", queued)
        gauge("cache_prefixes", "Prefixes in both tiers.", cache.__len__)
        gauge("cache_reserved_bytes", "Prefixes admitted or in use.", lambda: cache.live_bytes)
        gauge("cache_reusable_bytes", "Prefixes that may be evicted.", lambda: cache.idle_bytes)
        gauge("cache_evictions", "Prefixes evicted so far.", lambda: cache.evictions)
        gauge("step", "The training step of the weights.", step)
