"""checkpoint.json: what a checkpoint holds. A save takes effect when this file is replaced.

A whole checkpoint has format 1, and an increment format 2. Each is a promise to those who have
saved it; docs/checkpoint-format.md defines them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from nestc_runtime.checkpoints.files import DRAFT, MANIFEST, flush_folder, write_durably
from nestc_runtime.checkpoints.lineage import Lineage, ProgramRecord
from nestc_runtime.errors import StateError

WHOLE, INCREMENT = 1, 2  # the formats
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
    derived: Sequence[str] = ()  # each `hash_cross` or `bucketize` whose ids look it up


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
    rows: Mapping[str, int]  # by table; only parts of the kind `rank` have any

    @property
    def kind(self) -> str:
        """`dense`; `rank`, for rows; or `counters`, for the ids that wait for a row."""
        return PurePosixPath(self.file).stem.partition("-")[0]

    @property
    def writer(self) -> int:
        """The rank that wrote it."""
        return 0 if self.kind == "dense" else int(PurePosixPath(self.file).stem.split("-")[1])

    def check_size(self, folder: Path) -> None:
        path = folder / self.file
        if not path.is_file():
            raise StateError(f"its part {self.file} is missing; every rank must see every part")
        if (size := path.stat().st_size) != self.bytes:
            should = f"but should have {self.bytes:,}"
            raise StateError(f"its part {self.file} has {size:,} bytes, {should}")


@dataclass(frozen=True)
class Base:
    """The checkpoint to which an increment adds."""

    folder: str  # relative to the increment's
    sha256: str  # of its manifest, since step numbers recur after a rollback


@dataclass(frozen=True)
class Manifest:
    pipeline: str
    steps: int  # which is also the position in the learning-rate schedule
    seed: int
    position: Any  # in the data, in the words of whoever saved
    model: Model
    parts: Sequence[Part]
    ranks: int  # that saved it
    lineage: Lineage
    program: ProgramRecord | None  # nestc 0.1.0, and the packages that it made, recorded none
    evict_after: Mapping[str, int | None] = field(default_factory=dict)  # by dynamic table
    base: Base | None = None
    sha256: str = ""  # once it is written. It identifies the checkpoint

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def generation(self) -> str | None:
        """The folder of its parts."""
        return PurePosixPath(self.parts[0].file).parts[0] if self.parts else None


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    version = {_VERSION_KEY: INCREMENT if manifest.base else WHOLE}
    fields = json.loads(json.dumps(version | asdict(manifest)))
    del fields["sha256"]
    fields["sha256"] = _digest(fields)
    text = json.dumps(fields, indent=1)
    write_durably(folder / DRAFT, f"{text}\n".encode())
    (folder / DRAFT).replace(folder / MANIFEST)
    flush_folder(folder)
    return replace(manifest, sha256=fields["sha256"])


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
    if (version := fields[_VERSION_KEY]) not in (WHOLE, INCREMENT):
        raise StateError(f"{path} has format {version}, but this nestc reads formats 1 and 2")
    if (sha256 := fields.pop("sha256", None)) != _digest(fields):
        raise StateError(f"{path} is damaged: it does not match its own checksum")
    parts = [Part(**part) for part in fields["parts"]]
    program, base = fields.get("program"), fields.get("base")
    return Manifest(
        **{key: fields[key] for key in ("pipeline", "steps", "seed", "position")},
        model=_model(**fields["model"]),
        parts=parts,
        ranks=fields.get("ranks") or 1 + max((part.writer for part in parts), default=0),
        lineage=Lineage.from_json(fields.get("lineage", {})),
        program=program and ProgramRecord.from_json(program),
        evict_after=fields.get("evict_after", {}),
        base=base and Base(**base),
        sha256=sha256,
    )


def _digest(fields: Mapping[str, Any]) -> str:
    """Of the meaning, so that other line ends or indentation do no harm."""
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _model(tables: Mapping[str, Any], dense: Mapping[str, Any], **others: Any) -> Model:
    saved = {
        name: SavedTable(
            table["rows"], table["optimizer"], _arrays(table["columns"]), table.get("derived", ())
        )
        for name, table in tables.items()
    }
    return Model(saved, _arrays(dense), **others)


def _arrays(fields: Mapping[str, Any]) -> dict[str, Array]:
    return {name: Array(**array) for name, array in fields.items()}
