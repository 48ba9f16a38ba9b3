"""What a checkpoint came from: the program that saved it, and the files that it was trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class TrainedFile:
    path: str  # absolute, with links resolved
    bytes: int
    sha256: str
    stamp: str | None = None  # while the file system still gives this, the checksum still holds
    finished: bool = False  # every row has been trained on at least once


@dataclass(frozen=True)
class Lineage:
    """It goes with the weights: `load` takes it from a checkpoint, and `save` passes it on."""

    files: tuple[TrainedFile, ...] = ()
    warm_start: str | None = None  # the checkpoint of another run from which this one began

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        files = tuple(TrainedFile(**file) for file in fields.get("files", ()))
        return cls(files, fields.get("warm_start"))

    def with_files(self, files: Iterable[TrainedFile], finished: bool) -> Self:
        """Adds files, or brings their entries up to date. One that was finished stays so."""
        entries = {(file.path, file.sha256): file for file in self.files}
        for file in files:
            earlier = entries.get(key := (file.path, file.sha256), file)
            entries[key] = replace(file, finished=finished or earlier.finished)
        return replace(self, files=tuple(entries.values()))


@dataclass(frozen=True)
class Statement:
    """An input, a value of the graph, a loss or an output."""

    kind: str
    name: str  # an unnamed loss has its number
    text: str  # with constants worked out, and options at their defaults left out
    digest: str  # of all that it computes, whatever the values on the way are called


@dataclass(frozen=True)
class ProgramRecord:
    """A package's program.json, which each of its checkpoints repeats."""

    source: str
    overrides: Mapping[str, str]
    statements: Sequence[Statement]  # each after those that it uses
    settings: Mapping[str, str]  # all that may differ without a warning

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        statements = [Statement(**statement) for statement in fields["statements"]]
        return cls(fields["source"], fields["overrides"], statements, fields["settings"])

    @property
    def options(self) -> str:
        """The overrides, as they would be typed."""
        return " ".join(f"--set {key}={value}" for key, value in self.overrides.items())

    def first_difference(self, saved: "ProgramRecord") -> str | None:
        """Words for the first statement by which this program computes something else.

        Adding or removing an output is no difference, and nor is a value that nothing uses.
        """
        earlier = {(each.kind, each.name): each for each in saved.statements}
        changed = [
            (was, now)
            for now in self.statements
            if now.kind != "loss"
            and (was := earlier.get((now.kind, now.name)))
            and was.digest != now.digest
        ]
        removed, added = _losses_only_in(saved, self), _losses_only_in(self, saved)
        if not (removed or added or any(now.kind == "output" for _, now in changed)):
            return None
        if changed:
            was, now = changed[0]
            noun = "" if now.kind == "value" else f"the {now.kind} "
            if was.text == now.text:
                return f"{noun}`{now.name} = {now.text}` is computed from something else now"
            return f"{noun}`{now.name}` was `{was.text}`, and is now `{now.text}`"
        if removed and added:
            return f"the loss was `{removed[0].text}`, and is now `{added[0].text}`"
        return f"the loss `{(added or removed)[0].text}` is {'new' if added else 'gone'}"

    def changed_settings(self, saved: "ProgramRecord") -> Iterator[str]:
        for name in dict.fromkeys([*self.settings, *saved.settings]):
            was, now = (record.settings.get(name, "not set") for record in (saved, self))
            if was != now:
                yield f"{name} was {was}, and is now {now}"


def _losses_only_in(record: ProgramRecord, other: ProgramRecord) -> list[Statement]:
    theirs = {each.digest for each in other.statements if each.kind == "loss"}
    return [each for each in record.statements if each.kind == "loss" and each.digest not in theirs]
