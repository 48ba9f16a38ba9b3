"""The files of a checkpoint's folder: writing them to last, and removing them and no others."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from nestc_runtime.core.whole_files import locked, sync

MANIFEST = "checkpoint.json"
DRAFT = "checkpoint.json.draft"
EVALUATION = "evaluation.json"
LOCK = ".lock"
_GENERATION = re.compile(r"parts-([0-9]+)")
_PART = re.compile(r"(dense|(rank|counters)-[0-9]+)-[0-9]+\.safetensors")


def write_durably(path: Path, content: bytes) -> None:
    try:
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)  # a full disk does not say which file
        raise


def flush_folder(folder: Path) -> None:
    """Makes the names in it outlast a power cut, where the file system can."""
    with suppress(OSError):
        sync(folder)


def new_generation(folder: Path) -> str:
    """Makes a folder for one save's parts, so that it overwrites nothing of the save before."""
    numbers = [int(found[1]) for p in folder.iterdir() if (found := _GENERATION.fullmatch(p.name))]
    name = f"parts-{max(numbers, default=0) + 1}"
    (folder / name).mkdir()
    return name


def being_read(first_part: Path) -> AbstractContextManager[None]:
    """Inside, no other process removes that part or the others of its save."""
    return locked(first_part, shared=True)


@contextmanager
def without_readers(folder: Path, seconds: float = 0) -> Iterator[None]:
    """Keeps readers from a checkpoint. Raises BlockingIOError if one stays for that long."""
    with ExitStack() as stack:
        for generation in generations(folder):
            stack.enter_context(_unread(generation, seconds))
        yield


def remove_parts(folder: Path, but: str | None = None) -> None:
    """Of every generation but that one. One that is being read is left for the next time."""
    for generation in generations(folder):
        if generation.name != but:
            with suppress(OSError):
                with _unread(generation, 0):
                    for part in _parts(generation):
                        part.unlink()
                generation.rmdir()
    with suppress(OSError):
        (folder / DRAFT).unlink()


def remove_checkpoint(folder: Path) -> None:
    with suppress(OSError):
        for name in (MANIFEST, EVALUATION, LOCK):
            (folder / name).unlink(missing_ok=True)
        remove_parts(folder)
        folder.rmdir()


def holds_other_files(folder: Path) -> bool:
    own = {folder / name for name in (MANIFEST, DRAFT, EVALUATION, LOCK)}
    for generation in generations(folder):
        own.update([generation, *_parts(generation)])
    return any(path not in own for path in folder.rglob("*"))


def generations(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if _GENERATION.fullmatch(path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _unread(generation: Path, seconds: float) -> AbstractContextManager[None]:
    parts = _parts(generation)
    return locked(parts[0], seconds=seconds) if parts else nullcontext()


def _parts(generation: Path) -> list[Path]:
    return sorted(path for path in generation.iterdir() if _PART.fullmatch(path.name))
