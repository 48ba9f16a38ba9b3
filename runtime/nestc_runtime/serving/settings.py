"""What `nestc serve` tells its server, and the server's fixed limits. It imports no torch."""

from dataclasses import dataclass

BODY_BYTES = 16 * 2**20  # of one request, once decompressed
HELD_BYTES = 8 * BODY_BYTES  # of all the requests that are being read or answered
REQUEST_VALUES = 2**19  # samples and ids in one request, unless a single sample has more
KEY_BYTES = 256
QUEUE_REQUESTS = 1024
BODY_SECONDS = 30.0  # for a body to arrive
DRAIN_SECONDS = 30.0  # for the requests in flight to finish, after SIGTERM
WATCH_SECONDS = 0.5  # between looks for a new checkpoint


@dataclass(frozen=True)
class Settings:
    checkpoint: str
    host: str = "127.0.0.1"
    port: int = 8000
    device: str = "auto"
    budget: float = 0.05  # seconds in which a ranking should be answered
    cache: int = 10**9  # bytes of prefixes in both tiers; 0 turns the cache off
    device_cache: int | None = None  # of those, how many may be on the device; None is all
    admit_all: bool = False
    lifetime: float = 10.0  # seconds for which an admitted prefix is reserved
    queue: float = 2.0  # seconds that a request may wait; one that would wait longer is refused
    watch: bool = False
