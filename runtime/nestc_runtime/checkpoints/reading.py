"""Opens the newest checkpoint in a folder, though a run may be saving and pruning there."""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from nestc_runtime.checkpoints import files
from nestc_runtime.checkpoints.manifest import Base, Manifest, read_manifest
from nestc_runtime.checkpoints.series import ABANDONED, find_checkpoint
from nestc_runtime.core.whole_files import write_text
from nestc_runtime.errors import StateError


@dataclass(frozen=True)
class Scores:
    """A checkpoint's metrics. They come after it is saved, so they have a file of their own."""

    metrics: Mapping[str, float]
    files: list[str]  # the data that they were measured on
    digest: str | None = None  # of that data and the metrics' definitions


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        if not (folder / files.MANIFEST).exists():
            raise StateError(f"it has no {files.MANIFEST}, so it is not a whole checkpoint")
        return cls(folder, read_manifest(folder))

    def chain(self) -> list["Checkpoint"]:
        """A whole checkpoint, and then each increment up to this one."""
        links = [self]
        while base := links[-1].manifest.base:
            links.append(_find_base(links[-1].folder, base))
        return links[::-1]

    def check_sizes(self) -> None:
        """A quick look for damage in the whole chain, which reads no part."""
        for link in self.chain():
            with self.naming(link):
                for part in link.manifest.parts:
                    part.check_size(link.folder)

    @contextmanager
    def naming(self, link: "Checkpoint") -> Iterator[None]:
        """Says in which link of the chain an error lies."""
        try:
            yield
        except StateError as error:
            if link is self:
                raise
            raise StateError(f"it adds to {link.folder}, and there {error}") from error

    def scores(self) -> Scores | None:
        try:
            fields = json.loads((self.folder / files.EVALUATION).read_bytes())
            return Scores(**fields) if fields.pop("checkpoint") == self.manifest.sha256 else None
        except (OSError, ValueError, KeyError, TypeError):
            return None  # they can be measured again

    def put_scores(self, scores: Scores) -> None:
        fields = {"checkpoint": self.manifest.sha256, **asdict(scores)}
        write_text(json.dumps(fields, indent=1) + "\n", self.folder / files.EVALUATION)


@contextmanager
def reading(given: Path) -> Iterator[Checkpoint]:
    """The newest checkpoint in that folder. Inside, no writer removes it or what it adds to.

    A writer may get there first. So a failure counts only if the next try fails in the same way.
    """
    failure = None
    while True:
        with ExitStack() as stack:
            folder = given
            try:
                folder = find_checkpoint(given)
                checkpoint = _held(folder, stack)
            except (StateError, OSError) as error:
                if failure == (failure := f"cannot load {folder}: {error}"):
                    raise StateError(failure) from error
                continue
            yield checkpoint
            return


def open_checkpoint(folder: Path) -> Checkpoint:
    """The newest checkpoint in that folder at this moment."""
    with reading(folder) as checkpoint:
        return checkpoint


def _held(folder: Path, stack: ExitStack) -> Checkpoint:
    checkpoint = Checkpoint.at(folder)
    if parts := [part.file for part in checkpoint.manifest.parts]:
        with suppress(FileNotFoundError):  # it is gone, or else loading will name the damage
            stack.enter_context(files.being_read(folder / min(parts)))
    if Checkpoint.at(folder).manifest.sha256 != checkpoint.manifest.sha256:
        raise StateError(f"its {checkpoint.manifest.generation} was replaced while it was opened")
    return checkpoint


def _find_base(increment: Path, base: Base) -> Checkpoint:
    """A rollback may have moved the increment, or both of them, under `abandoned`."""
    real = increment.resolve()
    recorded = Path(os.path.normpath(real / base.folder))
    places = [recorded]
    if real.parent.name == ABANDONED:
        places.append(Path(os.path.normpath(real.parents[1] / real.name / base.folder)))
        places += real.parent.glob(f"{glob.escape(recorded.name)}.*")
    for place in places:
        with suppress(StateError):
            if (found := Checkpoint.at(place)).manifest.sha256 == base.sha256:
                return found
    cause = "is missing"
    if recorded.exists():
        try:
            Checkpoint.at(recorded)
            cause = "has been replaced by another checkpoint"
        except StateError as error:
            cause = f"is damaged: {error}"
    raise StateError(f"{increment} is an increment to {recorded}, which {cause}")
