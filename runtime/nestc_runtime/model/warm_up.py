"""Launches every kernel once before any collective runs.

Compiling one in the middle of a step would stall every rank, and loading one beside a running
collective can deadlock.
"""

from collections.abc import Sequence

import torch

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.pick_kernels import KernelsByWidth
from nestc_runtime.fused.fusion import FusedPass
from nestc_runtime.sequences.kernels import operand_dtype
from nestc_runtime.spec import GAP_BUCKETS, SUM_CHUNK, Group
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.rows import DTYPES


def warm_up_fused(fused: FusedPass | None, device: torch.device) -> None:
    if fused is not None and fused.warm_up is not None:
        fused.warm_up(
            torch.zeros(1, device=device), torch.zeros(1, dtype=torch.int64, device=device)
        )


def warm_up_attention(attention: KernelsByShape, device: torch.device) -> None:
    """On one list of one token. The results have room for any kind's channels."""
    integers = torch.arange(2, device=device)
    tiles, times = torch.cat([integers, integers[:1]])[None], integers[:1]
    for (kind, timed, heads, dim), kernels in attention.items():
        rows = torch.zeros(3, heads * dim, dtype=operand_dtype(kernels), device=device)
        qkv, out, gradient = rows, rows.clone(), rows.clone()
        sizes = (GAP_BUCKETS, heads, 2 * kernels.rows, GAP_BUCKETS)
        bias, log_sums, *sums = (torch.zeros(size, device=device) for size in sizes)
        softmax = kind == "softmax"
        biases = [bias] * (timed + (not softmax))
        operands: list[torch.Tensor | float] = [tiles, qkv, *biases, *[times] * timed, 1.0]
        kernels.forward([*operands, *[log_sums] * softmax], out)
        operands += [log_sums, log_sums] * softmax
        kernels.backward(operands, out, gradient, sums[softmax : 1 + timed])


def warm_up_picks(picks: KernelsByWidth, device: torch.device) -> None:
    starts = torch.arange(2, device=device)
    for width, kernels in picks.items():
        row, out = (torch.zeros(1, width, device=device) for _ in range(2))
        kernels.products(row, row, starts[None, :1], out)
        kernels.weighted_sums(row, (starts[:1], starts), row[0, :1], out)


def warm_up(groups: Sequence[Group], kernels: Sequence[GroupKernels], device: torch.device) -> None:
    """On one row, since a launch of none is skipped. No kernel is specialized to a count."""
    # Ascend's kernels have 32-bit offsets unless they are given an array too large for those.
    for apparent_rows in (1, 2**31) if device.type == "npu" else (1,):
        for group, kernel in zip(groups, kernels, strict=True):
            _warm_up_group(group, kernel, device, apparent_rows)


def _warm_up_group(
    group: Group, kernel: GroupKernels, device: torch.device, apparent_rows: int
) -> None:
    def zeros(width: int, dtype: torch.dtype = torch.float32, shift: int = 0) -> torch.Tensor:
        row = torch.zeros(shift + width, dtype=dtype, device=device)[shift:]
        return row.expand(apparent_rows, width)

    items = torch.zeros(SUM_CHUNK, dtype=torch.int64, device=device)  # enough to look for a chunk
    index, scale = items[:1], torch.ones(1, device=device)
    lists, flat = Jagged(items, torch.arange(2, device=device)), zeros(group.dim).squeeze(0)
    rows, other = (
        Rows(zeros(group.dim, DTYPES[group.dtype]), zeros(group.state_width)) for _ in range(2)
    )
    # A slice of rows may begin anywhere, and a kernel is compiled for its rows' alignment.
    slices = zeros(group.dim), zeros(group.dim, shift=1)
    kernel.copy(rows, index, other, index)
    kernel.gather(rows.weights, index, flat, index)
    kernel.gather_sums(rows.weights, lists, flat, index)
    for out in slices[: 2 if group.dim % 4 else 1]:
        kernel.pool(flat, lists, out)
    if not group.frozen:
        for gradients in slices:
            kernel.reduce(gradients, lists, flat, index)
        kernel.squared_norms(flat, lists, torch.empty_like(scale))
        kernel.update(rows, index, flat, lists, scale, 1.0, 1, index)
