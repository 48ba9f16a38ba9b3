"""The folder of `nestc train --checkpoint`: a checkpoint `step-N` for each of the last few saves.

One is `step-N.partial` while it is written or removed. So a `step-N` that lacks a file has been
damaged since, and is refused rather than passed over.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.manifest import Manifest, read_manifest
from nestc_runtime.errors import StateError

_WHOLE = re.compile(r"step-([0-9]+)")
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Series:
    folder: Path

    def newest(self) -> Path | None:
        """With no `step-N`, the folder itself if `Trainer.save` wrote to it."""
        if saved := self._saved():
            return saved[-1]
        return self.folder if (self.folder / files.MANIFEST).exists() else None

    def name(self, steps: int) -> Path:
        return self.folder / f"step-{steps:09}"

    def draft(self, steps: int) -> Path:
        """Where to save. A checkpoint of the same step is replaced in place."""
        whole = self.name(steps)
        return whole if whole.exists() else whole.with_suffix(_PARTIAL)

    def publish(self, draft: Path, keep: int) -> None:
        """Gives a finished save its name, and then removes all but the newest few."""
        draft.rename(draft.with_suffix(""))
        files.flush_folder(self.folder)
        for old in self._saved()[:-keep]:
            if not (old.is_symlink() or files.holds_other_files(old)):
                old.rename(old.with_suffix(_PARTIAL))
        self.remove_partial()

    def remove_partial(self) -> None:
        for path in self.folder.glob(f"step-*{_PARTIAL}"):
            if _WHOLE.fullmatch(path.stem) and not path.is_symlink():
                files.remove_checkpoint(path)

    def _saved(self) -> list[Path]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        steps = {path: int(found[1]) for path in paths if (found := _WHOLE.fullmatch(path.name))}
        return sorted(filter(Path.is_dir, steps), key=steps.__getitem__)


def find_checkpoint(folder: Path) -> Path:
    """The checkpoint in that folder, or else the newest of the series in it."""
    if (folder / files.MANIFEST).exists():
        return folder
    if not folder.is_dir():
        raise StateError("it is not a folder" if folder.exists() else "there is no such folder")
    if newest := Series(folder).newest():
        return newest
    raise StateError(f"it has no {files.MANIFEST}, so it is not a whole checkpoint")


def open_checkpoint(folder: Path) -> tuple[Path, Manifest]:
    """The checkpoint that `nestc train` would resume from."""
    try:
        found = Series(folder).newest() or find_checkpoint(folder)
        return found, read_manifest(found)
    except (StateError, OSError) as error:
        raise StateError(f"cannot load {folder}: {error}") from error
