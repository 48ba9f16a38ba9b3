"""The files of a checkpoint's folder: writing them to last, and removing them and no others."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MANIFEST = "checkpoint.json"
DRAFT = "checkpoint.json.draft"
_GENERATION = re.compile(r"parts-([0-9]+)")
_PART = re.compile(r"(dense|rank-[0-9]+)-[0-9]+\.safetensors")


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
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def new_generation(folder: Path) -> str:
    """Makes a folder for one save's parts, so that it overwrites nothing of the save before."""
    numbers = [int(found[1]) for p in folder.iterdir() if (found := _GENERATION.fullmatch(p.name))]
    name = f"parts-{max(numbers, default=0) + 1}"
    (folder / name).mkdir()
    return name


def remove_parts(folder: Path, but: str | None = None) -> None:
    """Of every generation but that one. What cannot be removed is left for the next time."""
    for generation in _generations(folder):
        if generation.name != but:
            with suppress(OSError):
                for part in _parts(generation):
                    part.unlink()
                generation.rmdir()
    with suppress(OSError):
        (folder / DRAFT).unlink()


def remove_checkpoint(folder: Path) -> None:
    with suppress(OSError):
        (folder / MANIFEST).unlink(missing_ok=True)
        remove_parts(folder)
        folder.rmdir()


def holds_other_files(folder: Path) -> bool:
    generations = list(_generations(folder))
    own = {folder / MANIFEST, folder / DRAFT, *generations}
    own.update(part for generation in generations for part in _parts(generation))
    return any(path not in own for path in folder.rglob("*"))


def _generations(folder: Path) -> Iterator[Path]:
    named = (path for path in folder.iterdir() if _GENERATION.fullmatch(path.name))
    return (path for path in named if path.is_dir() and not path.is_symlink())


def _parts(generation: Path) -> list[Path]:
    return [path for path in generation.iterdir() if _PART.fullmatch(path.name)]
