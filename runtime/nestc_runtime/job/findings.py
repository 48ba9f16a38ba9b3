"""What a job measures for the simulator, which reads it without torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class TableSurvey:
    frequencies: Mapping[int, int]  # by count, how many keys were seen that many times
    # Once samples are clustered, by the number of micro-batches: the share of a worker's keys
    # that each is the first to use, and the last.
    first_uses: Mapping[int, Sequence[float]]
    last_uses: Mapping[int, Sequence[float]]

    def shares(self, micro_batches: int, last: bool) -> Sequence[float] | None:
        return (self.last_uses if last else self.first_uses).get(micro_batches)


@dataclass(frozen=True)
class Survey:
    """The ids of some of the user's data."""

    samples: int
    lengths: Mapping[str, float]  # the mean, for each list
    tables: Mapping[str, TableSurvey]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_bytes())
        tables = {
            name: TableSurvey(*({int(n): x for n, x in part.items()} for part in table.values()))
            for name, table in fields["tables"].items()
        }
        return cls(fields["samples"], fields["lengths"], tables)
