"""Launches every kernel once before any collective runs.

Compiling one in the middle of a step would stall every rank, and loading one beside a running
collective can deadlock.
"""

from collections.abc import Sequence

import torch

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.fused.fusion import FusedPass
from nestc_runtime.sequences.kernels import operand_dtype
from nestc_runtime.spec import GAP_BUCKETS, Group
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.rows import empty_rows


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


def warm_up(groups: Sequence[Group], kernels: Sequence[GroupKernels], device: torch.device) -> None:
    """On one row, since a launch of none is skipped. No kernel is specialized to a count."""
    index, scale = torch.zeros(1, dtype=torch.int64, device=device), torch.ones(1, device=device)
    lists = Jagged(index, torch.arange(2, device=device))
    for group, kernel in zip(groups, kernels, strict=True):
        rows, other = (Rows(*map(torch.zeros_like, empty_rows(group, 1, device))) for _ in range(2))
        flat, vectors = scale.new_zeros(group.dim), scale.new_zeros(1, group.dim)
        kernel.copy(rows, index, other, index)
        kernel.gather(rows.weights, index, flat, index)
        kernel.gather_sums(rows.weights, lists, flat, index)
        kernel.pool(flat, lists, vectors)
        if not group.frozen:
            # autograd may hand over a slice, and a kernel is compiled for its rows' alignment.
            for gradients in (vectors, scale.new_zeros(1, 1 + group.dim)[:, 1:]):
                kernel.reduce(gradients, lists, flat, index)
            kernel.squared_norms(flat, lists, torch.empty_like(scale))
            kernel.update(rows, index, flat, lists, scale, 0.0, 1)
