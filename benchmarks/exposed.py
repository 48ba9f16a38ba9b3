"""Counts the bytes of the exchange that no computation can hide, on two ranks.

    python -m benchmarks.exposed [--program PROGRAM --data FILE]

Those are the first micro-batch's `rows` and the last one's `gradients`.
"""

import argparse
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

import pytest

from benchmarks import shaped, workloads
from nestc_codegen.lower import lower
from nestc_dsl import parse
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.plan import Kind
from nestc_runtime.training.trainer import Batch
from tests.support.ranks import build, on_ranks
from tests.support.traffic import watch_traffic

RANKS, STEPS, PARTS = 2, 8, (3, 8)
EXCHANGES = (Kind.EARLY, Kind.ROWS, Kind.GRADIENTS, Kind.LATE)


def shares_of(text: str, data: Path | None, rank: int) -> list[Batch]:
    if data is None:
        return workloads.batches("sequence", STEPS + 2, rank)
    spec = lower(parse(text))
    reader = FileData(data, spec.inputs, spec.inputs, Share(spec.batch, rank, RANKS), 0)
    return list(islice(reader.batches(), STEPS + 2))


def count(text: str, shares: Sequence[Sequence[Batch]], parts: int, **settings: str) -> str:
    """Leaves out the first batch and the last, which have a neighbour on one side only."""
    with pytest.MonkeyPatch.context() as patches:
        messages = watch_traffic(patches)
        package = build(text, micro_batches=parts, shard="rows", **settings)
        on_ranks(package, RANKS, lambda trainer: list(trainer.train(shares[trainer.rank])))
    steady = [(m.operation, size) for m, size in messages.items() if 0 < m.batch <= STEPS]
    total = sum(size for operation, size in steady if operation.kind in EXCHANGES)
    ends = sum(size for o, size in steady if o.name in ("rows.0", f"gradients.{parts - 1}"))
    return f"{ends / total:.1%} of {total / RANKS / STEPS / 1e6:.2f} MB"


def without_sending_once(batches: Sequence[Batch], parts: int) -> float:
    """How many times more rows of `history` would travel, if each micro-batch fetched its own."""
    once = again = 0
    for values, lengths in (batch["history"] for batch in batches):
        pieces = values.split([int(some.sum()) for some in lengths.tensor_split(parts)])
        once += len(values.unique())
        again += sum(len(piece.unique()) for piece in pieces)
    return again / once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=shaped.PROGRAMS / "sequence.nest")
    parser.add_argument("--data", type=Path, help="or else the `sequence` workload's")
    options = parser.parse_args()
    text = options.program.read_text()
    shares = [shares_of(text, options.data, rank) for rank in range(RANKS)]
    for parts in PARTS:
        print(f"micro_batches {parts}: {without_sending_once(shares[0], parts):.2f} times the rows")
    for parts, early, cluster in product(PARTS, ("false", "true"), ("none", "keys")):
        found = count(text, shares, parts, early_rows=early, cluster=cluster)
        print(f"micro_batches {parts}, early_rows {early}, cluster {cluster}: {found}", flush=True)


if __name__ == "__main__":
    main()
