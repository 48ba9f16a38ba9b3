"""A checkpoint's parts: safetensors files, each small enough to hold beside the model."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from nestc_runtime.checkpoints.files import write_durably
from nestc_runtime.checkpoints.manifest import Part
from nestc_runtime.errors import StateError

PART_BYTES = 32 << 20
IDS = "ids"
WEIGHTS, OPTIMIZER, TABLES, COUNTERS = "weights", "optimizer", "tables", "counters"
OWN_OPTIMIZER = "dense_optimizer"

Sections = dict[str, dict[str, Tensor]]


class PartWriter:
    """Packs tensors, each named `KIND/OWNER/NAME`, into files named `STEM-0.safetensors` and on."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._waiting: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._rows: defaultdict[str, int] = defaultdict(int)
        self._bytes = 0
        self._written: list[Part] = []

    def add(self, kind: str, owner: str, tensors: Mapping[str, Tensor]) -> None:
        """These stay in one part."""
        for name, tensor in tensors.items():
            self._waiting[f"{kind}/{owner}/{name}"].append(tensor)
            self._bytes += tensor.nbytes
        if self._bytes >= PART_BYTES:
            self._flush()

    def add_rows(self, table: str, ids: Tensor, columns: Mapping[str, Tensor]) -> None:
        self._rows[table] += len(ids)
        self.add(TABLES, table, {IDS: ids, **columns})

    def finish(self) -> list[Part]:
        if self._waiting:
            self._flush()
        return self._written

    def _flush(self) -> None:
        content = safetensors.torch.save(
            {name: _joined(self._waiting.pop(name)) for name in list(self._waiting)}
        )
        file = f"{self._stem}-{len(self._written)}.safetensors"
        write_durably(self._folder / file, content)
        digest = hashlib.sha256(content).hexdigest()
        self._written.append(Part(file, len(content), digest, dict(self._rows)))
        self._rows.clear()
        self._bytes = 0


def check_content(folder: Path, part: Part) -> None:
    with (folder / part.file).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != part.sha256:
            raise StateError(
                f"its part {part.file} does not match its checksum: "
                "it is damaged, or belongs to another checkpoint"
            )


def read_part(folder: Path, part: Part, kind: str) -> Sections:
    """Its tensors of that kind, by owner and name. They map the file, so only use reads them."""
    sections: Sections = {}
    for key, tensor in safetensors.torch.load_file(folder / part.file).items():
        if key.startswith(f"{kind}/"):
            owner, _, name = key.removeprefix(f"{kind}/").rpartition("/")
            sections.setdefault(owner, {})[name] = tensor
    return sections


def _joined(pieces: list[Tensor]) -> Tensor:
    """Always a copy, since safetensors refuses weights that are tied."""
    if len(pieces) > 1:
        return torch.cat(pieces).cpu()
    return pieces[0].detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
