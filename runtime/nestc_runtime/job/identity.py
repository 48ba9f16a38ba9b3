"""Recognizes data files by what they hold, so that they may be moved or copied."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from nestc_runtime.checkpoints.lineage import TrainedFile
from nestc_runtime.data.files import DataPath
from nestc_runtime.distributed.agreement import together
from nestc_runtime.distributed.network import Network

_SAMPLED_BYTES = 1 << 16
_SETTLED_NANOSECONDS = 2 * 10**9  # file times are this coarse on some file systems


def fingerprint(files: Sequence[DataPath]) -> str:
    """Of each file's size and two ends. It is quick, so every rank can check its own copy."""
    return ["", *running_fingerprints(files)][-1]


def running_fingerprints(files: Sequence[DataPath]) -> Iterator[str]:
    """Those of the first file, of the first two, and so on."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read() + str(size).encode())
        yield digest.hexdigest()[:16]


def identify(
    network: Network, files: Sequence[DataPath], known: Iterable[TrainedFile] = ()
) -> list[TrainedFile]:
    """A collective, in which the ranks share out the reading of every byte.

    A file that is `known`, and has not been touched since, is not read again.
    """
    by_stamp = {(file.path, file.stamp): file for file in known if file.stamp}

    def identify_own() -> list[object]:
        return [asdict(_identified(path, by_stamp)) for path in files[network.rank :: network.size]]

    shares = together(network, "cannot read the data", identify_own)
    return [TrainedFile(**shares[n % network.size][n // network.size]) for n in range(len(files))]


def content_of(files: Iterable[TrainedFile]) -> str:
    return hashlib.sha256("".join(file.sha256 for file in files).encode()).hexdigest()[:32]


def stamp_of(path: DataPath) -> str | None:
    """It changes whenever the file does. A file that was written just now has none yet."""
    status = path.stat()
    if 0 <= time.time_ns() - status.st_ctime_ns < _SETTLED_NANOSECONDS:
        return None
    return f"{status.st_size}-{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def checksum(path: DataPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identified(path: DataPath, by_stamp: dict[tuple[str, str], TrainedFile]) -> TrainedFile:
    name, stamp = str(path.resolve()), stamp_of(path)
    if stamp and (name, stamp) in by_stamp:
        return replace(by_stamp[name, stamp], finished=False)
    return TrainedFile(name, path.stat().st_size, checksum(path), stamp)
