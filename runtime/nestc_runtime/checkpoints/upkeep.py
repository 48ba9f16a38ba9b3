"""Removes a run's old checkpoints, and rolls it back. The caller is the folder's one writer."""

import itertools
import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.checkpoints.series import ABANDONED, BEST, PARTIAL, Series
from nestc_runtime.core.whole_files import sync, write_text
from nestc_runtime.errors import StateError

READER_SECONDS = 60.0  # how long a rollback waits for a reader of a checkpoint that it must move
_ROLLBACK = ".rolled-back"


def prune(series: Series, keep: int, spared_steps: Collection[int | None] = ()) -> None:
    """Spares also one that is being read or holds a user's file, and what any that stays needs."""
    needed: set[Path] = set()
    for outside in (series.folder, series.folder / BEST, *series.folder.glob(f"{ABANDONED}/*")):
        needed |= _bases(outside)
    for age, (folder, steps) in enumerate(reversed(series.step_folders().items())):
        stays = age < keep or steps in spared_steps or folder.resolve() in needed
        if (stays or not _retire(folder)) and folder.resolve() not in needed:
            needed |= _bases(folder)
    series.remove_partial()


def roll_back(series: Series, steps: int | None) -> str | None:
    """Moves the checkpoints after that step under `abandoned`. Returns words for what it did.

    The same rollback is not applied again until a command without it has used the folder.
    """
    mark = series.folder / _ROLLBACK
    if steps is None:
        mark.unlink(missing_ok=True)
        return None
    if mark.exists() and mark.read_text(encoding="utf-8").strip() == str(steps):
        return f"--resume-from {steps} has been applied already; to roll back again, remove {mark}"
    saved, target = series.with_best(), series.at_step(steps)
    Checkpoint.at(target).check_sizes()  # so that nothing is moved for the sake of a broken one
    if target == series.folder / BEST:
        _copy(target, series.name(steps))
    later = [folder for folder, number in saved.items() if number > steps]
    for folder in reversed(later):
        _abandon(series, folder, saved[folder])
    write_text(json.dumps(steps) + "\n", mark)
    moved = f"; the later checkpoints are in {series.folder / ABANDONED}" if later else ""
    return f"rolled back to step {steps:,}{moved}"


def _bases(folder: Path) -> set[Path]:
    try:
        return {link.folder.resolve() for link in Checkpoint.at(folder).chain()[:-1]}
    except StateError:
        return set()


def _retire(folder: Path) -> bool:
    if not (folder.is_symlink() or files.holds_other_files(folder)):
        with suppress(OSError), files.without_readers(folder):
            folder.rename(folder.with_suffix(PARTIAL))
            return True
    return False


def _abandon(series: Series, folder: Path, steps: int) -> None:
    (abandoned := series.folder / ABANDONED).mkdir(exist_ok=True)
    name = series.name(steps).name if folder == series.folder else folder.name
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    place = next(abandoned / each for each in names if not (abandoned / each).exists())
    try:
        with files.without_readers(folder, READER_SECONDS):
            if folder != series.folder:
                folder.rename(place)
                return
            place.mkdir()
            for own in (folder / files.MANIFEST, *files.generations(folder)):
                own.rename(place / own.name)
    except BlockingIOError:
        raise StateError(f"{folder} is being read, so it cannot be moved; try again") from None


def _copy(checkpoint: Path, step_folder: Path) -> None:
    draft, parts = step_folder.with_suffix(PARTIAL), Checkpoint.at(checkpoint).manifest.parts
    for name in (*(part.file for part in parts), files.MANIFEST):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        sync(Path(shutil.copyfile(checkpoint / name, draft / name)))
    draft.rename(step_folder)
