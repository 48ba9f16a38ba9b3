"""How nestc writes an output: under a name of its own, and into place only once it is whole.

So two writers never mix their bytes, a reader never sees half a file, and an error or a signal
leaves what was there before. Any OSError inside becomes a NestError that names the output.
"""

import fcntl
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nestc_runtime.errors import reporting_os_errors

_POLL_SECONDS = 0.01


def write_text(text: str, path: Path) -> None:
    with whole_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_texts(files: Mapping[str, str], draft: Path) -> None:
    """Fills the draft of a `whole_folder`. The keys are paths within it."""
    for name, text in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives a path to write, with the same file name, which replaces `path` if all goes well.

    Ranks can be killed outright, so a command enters this itself and hands them the draft.
    """
    target = Path(os.path.realpath(path))
    with reporting_os_errors(f"cannot write {path}"):
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must stay
            yield path
            return
        with _scratch_in(target.parent) as scratch:
            yield (draft := scratch / path.name)
            sync(draft)
            draft.replace(target)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, whose files go into `path` if all goes well. Others there stay."""
    parent = path if os.path.isdir(path) else path.parent  # noqa: PTH112 (it never raises)
    with reporting_os_errors(f"cannot write {path}"), _scratch_in(parent) as draft:
        yield draft
        for file in _files_in(draft):
            sync(file)
        path.mkdir(exist_ok=True)
        with locked(path):
            try:
                _move_files(draft, path)
            finally:  # after a signal, move the rest: half old and half new would be neither
                _move_files(draft, path)


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_files(draft: Path, folder: Path) -> None:
    for file in _files_in(draft):
        place = folder / file.relative_to(draft)
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)
        if place.suffix == ".py":  # bytecode is checked by size and whole seconds, which can match
            for stale in place.parent.glob(f"__pycache__/{place.stem}.*.pyc"):
                stale.unlink(missing_ok=True)


def _files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


@contextmanager
def _scratch_in(parent: Path) -> Iterator[Path]:
    scratch = parent / f".nestc-{secrets.token_hex(8)}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def locked(path: Path, shared: bool = False, seconds: float = math.inf) -> Iterator[None]:
    """Holds a file or folder that exists. Raises BlockingIOError after waiting that long.

    The lock is between processes, and the system frees it however its holder ends.
    """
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
