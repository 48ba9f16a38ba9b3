"""A step's time with each kind of table, and how much of a disk's time the lookahead hides.

For Linux. The large table reserves `--gigabytes` of disk; make that more than the machine's memory.
"""

import argparse
import ctypes
import sys
import time
from pathlib import Path

import torch

from nestc_runtime.tables.disk import disk_folder
from nestc_runtime.training.trainer import Batch
from tests.support.ranks import build

STEPS, SAMPLES, IDS, DIM = 30, 1024, 2, 64
ROW_BYTES = 4 * DIM + 8
MS_SYNC, MADV_PAGEOUT = 4, 21
PROGRAM = """
pipeline stored
input keys  : ids(max = {ids})
input label : float
table t ({table}, dim = {dim})
graph {{ logit = mlp(sum(t[keys]), [1024, 1024, 1]) }}
loss bce(logit, label)
schedule {{ lookahead = {lookahead}, micro_batches = 1 }}
"""


def batches(rows: int) -> list[Batch]:
    """Uniform ids, so that hardly any is used twice."""
    keys = torch.randint(rows, (STEPS, SAMPLES * IDS), generator=torch.Generator().manual_seed(0))
    lengths, label = torch.full((SAMPLES,), IDS), torch.ones(SAMPLES)
    return [{"keys": (ids, lengths), "label": label} for ids in keys]


def page_out() -> None:
    """Leaves none of the table in memory, as if it had all been pushed out by other rows."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {disk_folder().resolve()}/" in line and line.endswith("(deleted)"):
            first, stop = (int(address, 16) for address in line.split()[0].split("-"))
            span = ctypes.c_void_p(first), ctypes.c_size_t(stop - first)
            if libc.msync(*span, MS_SYNC) or libc.madvise(*span, MADV_PAGEOUT):
                sys.exit("the table cannot be paged out")


def bytes_read() -> int:
    counts = dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))
    return int(counts["read_bytes:"])


def measure(table: str, rows: int, lookahead: int) -> None:
    """The first pass writes the rows that the timed one reads."""
    started = time.perf_counter()
    text = PROGRAM.format(table=table, lookahead=lookahead, ids=IDS, dim=DIM)
    with build(text).Trainer(device="cpu") as trainer:
        opening, given = time.perf_counter() - started, batches(rows)
        list(trainer.train(given))
        page_out()
        started, read = time.perf_counter(), bytes_read()
        list(trainer.train(given))
        step, read = (time.perf_counter() - started) / STEPS, (bytes_read() - read) / STEPS
    print(
        f"{table:34} lookahead {lookahead}: {1000 * step:5.1f} ms a step, "
        f"{read / 1e6:4.1f} MB read a step, {opening:.1f} s to compile and start"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=int, default=32)
    large, small = parser.parse_args().gigabytes * 10**9 // ROW_BYTES, 10**6
    torch.set_num_threads(1)
    for table, rows in (
        (f"rows = {small}", small),
        ("rows = dynamic", large),
        (f"rows = {large}, store = disk", large),
    ):
        for lookahead in (0, 1):
            measure(table, rows, lookahead)


if __name__ == "__main__":
    main()
