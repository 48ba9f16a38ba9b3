"""Locks between processes. The system frees one however its holder ends."""

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_POLL_SECONDS = 0.01


@contextmanager
def locked(path: Path, shared: bool = False, seconds: float = math.inf) -> Iterator[None]:
    """Holds a file or folder that exists. Raises BlockingIOError after waiting that long."""
    # NFS gives an exclusive lock only on a file that is open for writing.
    descriptor = os.open(path, os.O_RDONLY if shared or path.is_dir() else os.O_RDWR)
    holder = os.getpid()
    try:
        _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, seconds)
        yield
    finally:
        if os.getpid() == holder:  # a forked child, such as a loader's worker, would keep it held
            _acquire(descriptor, fcntl.LOCK_UN, 0)
        os.close(descriptor)


def _acquire(descriptor: int, kind: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_POLL_SECONDS)
        except OSError:
            return None  # some network file systems have no locks
