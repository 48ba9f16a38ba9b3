"""checkpoint.json: what a checkpoint holds. A save takes effect when this file is replaced.

Format 1 is a promise to those who have saved it; docs/checkpoints.md defines it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from nestc_runtime.checkpoints.files import DRAFT, MANIFEST, flush_folder, write_durably
from nestc_runtime.errors import StateError

FORMAT = 1
_VERSION_KEY = "nestc_checkpoint"


@dataclass(frozen=True)
class Array:
    dtype: str  # as torch names it
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@dataclass(frozen=True)
class SavedTable:
    rows: int | str  # or "dynamic"
    optimizer: str
    columns: Mapping[str, Array]  # of one row


@dataclass(frozen=True)
class Model:
    """All that a checkpoint and a program must have in common."""

    tables: Mapping[str, SavedTable]
    dense: Mapping[str, Array]
    dense_optimizer: str
    hashes: Mapping[str, int | None]  # each id input's `hash`


@dataclass(frozen=True)
class Part:
    file: str  # relative to the checkpoint's folder
    bytes: int
    sha256: str
    rows: Mapping[str, int]  # by table; the dense parts have none


@dataclass(frozen=True)
class Manifest:
    pipeline: str
    steps: int  # which is also the position in the learning-rate schedule
    seed: int
    position: Any  # in the data, in the words of whoever saved
    model: Model
    parts: Sequence[Part]

    @property
    def generation(self) -> str | None:
        """The folder of its parts."""
        return PurePosixPath(self.parts[0].file).parts[0] if self.parts else None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = json.loads(json.dumps({_VERSION_KEY: FORMAT, **asdict(manifest)}))
    text = json.dumps(fields | {"sha256": _digest(fields)}, indent=1)
    write_durably(folder / DRAFT, f"{text}\n".encode())
    (folder / DRAFT).replace(folder / MANIFEST)
    flush_folder(folder)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise StateError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise StateError(f"{path} is cut or damaged ({error})") from error
    if not isinstance(fields, dict) or _VERSION_KEY not in fields:
        raise StateError(f"{path} was not written by nestc")
    if (version := fields[_VERSION_KEY]) != FORMAT:
        raise StateError(f"{path} has format {version}, but this nestc reads format {FORMAT}")
    if fields.pop("sha256", None) != _digest(fields):
        raise StateError(f"{path} is damaged: it does not match its own checksum")
    parts = [Part(**part) for part in fields["parts"]]
    facts = (fields[key] for key in ("pipeline", "steps", "seed", "position"))
    pipeline, steps, seed, position = facts
    return Manifest(pipeline, steps, seed, position, _model(**fields["model"]), parts)


def _digest(fields: Mapping[str, Any]) -> str:
    """Of the meaning, so that other line ends or indentation do no harm."""
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _model(tables: Mapping[str, Any], dense: Mapping[str, Any], **others: Any) -> Model:
    saved = {
        name: SavedTable(table["rows"], table["optimizer"], _arrays(table["columns"]))
        for name, table in tables.items()
    }
    return Model(saved, _arrays(dense), **others)


def _arrays(fields: Mapping[str, Any]) -> dict[str, Array]:
    return {name: Array(**array) for name, array in fields.items()}
