"""A run's folder, which has a checkpoint `step-N` for each of the last few saves.

One is `step-N.partial` while it is written or removed. So a `step-N` that lacks a file has been
damaged since, and is refused rather than passed over. `Trainer.save` may also have written a
checkpoint in the run's folder itself.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.manifest import read_manifest
from nestc_runtime.core.whole_files import locked
from nestc_runtime.errors import StateError

BEST, ABANDONED, PARTIAL = "best", "abandoned", ".partial"
LOCK_SECONDS = 2.0  # the ranks of a command that was just killed take a moment to follow it
_STEP = re.compile(r"step-([0-9]+)")
_DIGITS = 9
_held: set[tuple[int, int, Path]] = set()  # the process, the thread and the folder


@dataclass(frozen=True)
class Series:
    folder: Path

    def name(self, steps: int) -> Path:
        return self.folder / f"step-{steps:0{_DIGITS}}"

    def step_folders(self) -> dict[Path, int]:
        """With the steps of each, oldest first."""
        if not self.folder.is_dir():
            return {}
        with os.scandir(self.folder) as entries:  # one look, since a run may be renaming them
            named = [entry.name for entry in entries if is_step_name(entry.name) and entry.is_dir()]
        steps = sorted((int(name.removeprefix("step-")), name) for name in named)
        return {self.folder / name: number for number, name in steps}

    def checkpoints(self) -> dict[Path, int]:
        """The same with the folder's own checkpoint, which among equals is the later."""
        found = self.step_folders()
        if (self.folder / files.MANIFEST).exists():
            found[self.folder] = read_manifest(self.folder).steps
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def newest(self) -> Path | None:
        """The checkpoint with the most steps."""
        return next(reversed(self.checkpoints()), None)

    def with_best(self) -> dict[Path, int]:
        """The same as `checkpoints`, after `best` if there is one."""
        best = self.folder / BEST
        has_best = (best / files.MANIFEST).exists()
        return ({best: read_manifest(best).steps} if has_best else {}) | self.checkpoints()

    def at_step(self, steps: int) -> Path:
        """The checkpoint of that step. One that a rollback has abandoned does not count."""
        by_step = {number: folder for folder, number in self.with_best().items()}
        if steps not in by_step:
            known = ", ".join(map(str, sorted(by_step))) or "none"
            raise StateError(f"it has no checkpoint of step {steps}; it has {known}")
        return by_step[steps]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the folder, and is its one writer. A thread that is inside may enter again."""
        if (holder := (os.getpid(), threading.get_ident(), self.folder.resolve())) in _held:
            yield
            return
        if self.folder.exists() and not self.folder.is_dir():
            raise StateError("it is not a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        (lock := self.folder / files.LOCK).touch()
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(lock, seconds=LOCK_SECONDS))
            except BlockingIOError:
                cause = "another `nestc train` is saving there, or another `Trainer.save`"
                raise StateError(cause) from None
            _held.add(holder)
            stack.callback(_held.remove, holder)
            yield

    def remove_partial(self) -> None:
        for path in self.folder.glob(f"step-*{PARTIAL}"):
            if is_step_name(path.stem) and not path.is_symlink():
                files.remove_checkpoint(path)


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def is_step_folder(folder: Path) -> bool:
    """Whether it has a name that `Series.name` gives. Once saved, such a folder never changes."""
    return bool((found := _STEP.fullmatch(folder.name)) and len(found[1]) >= _DIGITS)


def refuse_as_run(folder: Path) -> None:
    """A checkpoint of a run cannot become the folder of another."""
    real = folder.resolve()
    for each in (real, *real.parents):
        is_saved = (each / files.MANIFEST).exists()
        if is_step_folder(each) or (is_saved and is_step_name(each.name)):
            step = int(each.name.removeprefix("step-"))
        elif is_saved and each.name == BEST and Series(each.parent).step_folders():
            step = read_manifest(each).steps
        else:
            continue
        raise StateError(
            f"cannot train in {folder}: a run's checkpoint never changes\n"
            f"help: to go back to it, use `--checkpoint {each.parent} --resume-from {step}`; "
            f"to begin another run from it, use `--warm-start {each}`"
        )


def find_checkpoint(folder: Path) -> Path:
    """The newest checkpoint in that folder. A step folder stands for itself alone."""
    if not folder.is_dir():
        raise StateError("it is not a folder" if folder.exists() else "there is no such folder")
    if is_step_name(folder.resolve().name) and (folder / files.MANIFEST).exists():
        return folder
    return Series(folder).newest() or folder
