"""The groups whose kernels are tested, and arguments for them."""

import importlib.util
import os
import sys
from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nestc_codegen.kernels import render_kernels, state_of
from nestc_codegen.kernels.attention import Attention, Form
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.sequences import attention, past
from nestc_runtime.spec import GAP_BUCKETS, Call, Group
from nestc_runtime.tables.kernels import Rows
from nestc_runtime.tables.rows import DTYPES
from tests.support.twins import Twin

KERNELS = ("copy", "gather", "gather_sums", "pool", "reduce", "squared_norms", "update")
SPARE = 3  # rows that no kernel is told of, and none may change
WILD = 2**40  # an item or offset that no kernel may follow
OPTIONS = {
    "sgd": {},
    "adagrad": {"eps": 1e-3, "initial_accumulator_value": 0.1},
    "adam": {"betas": (0.8, 0.95), "eps": 1e-3},
    "rowwise_adagrad": {"eps": 1e-3},
    "ftrl": {"l1": 0.5, "l2": 0.25, "beta": 1.0},
}


def group(optimizer, dim, dtype="fp32", rounding="nearest", **options):
    call = Call(optimizer, {"lr": 0.125, **OPTIONS[optimizer], **options})
    return Group(dim, call, state_of(call, dim), tables=(), dtype=dtype, rounding=rounding)


def label(group):
    return f"{group.optimizer.name}-{group.dim}-{group.dtype}"


def with_every_width(*groups):
    """Compiling takes time, so the rest of the widths wait for .ci/every-width."""
    if not os.environ.get("NESTC_TEST_EVERY_WIDTH"):
        return groups
    widths = (1, 3, 4, 16, 64, 128, 131, 1280, 4100)
    every = [*groups, *(group(optimizer, dim) for dim in widths for optimizer in OPTIONS)]
    every += [group("adam", dim, dtype) for dim in widths for dtype in ("fp16", "bf16")]
    return tuple({label(group): group for group in every}.values())


# Each way a width can meet a tile: odd, padded, exact, and several tiles with a rest.
GROUPS = with_every_width(
    group("sgd", 64),
    group("adam", 3),
    group("adagrad", 12),
    group("rowwise_adagrad", 12),
    group("rowwise_adagrad", 300),
    group("sgd", 3, "fp16"),
    group("rowwise_adagrad", 12, "bf16"),
    group("ftrl", 12),
    group("sgd", 12, "fp16", "stochastic"),
    group("rowwise_adagrad", 300, "bf16", "stochastic", l2=0.5),
)

# Every form, and each way a head can meet a tile: odd, padded, exact, and several with a rest.
ATTENTION = (
    Attention(Form("hstu", timed=False), heads=3, dim=5),
    Attention(Form("hstu", timed=True), heads=2, dim=32),
    Attention(Form("fuxi", timed=False), heads=1, dim=12),
    Attention(Form("fuxi", timed=True), heads=2, dim=35),
    Attention(Form("softmax", timed=False), heads=2, dim=35),
    Attention(Form("softmax", timed=True), heads=3, dim=8),
)
if os.environ.get("NESTC_TEST_EVERY_WIDTH"):
    ATTENTION += tuple(
        Attention(each.form, 2, dim) for each in ATTENTION for dim in (1, 16, 50, 64, 128, 131)
    )
CACHED = tuple(shape._replace(cached=True) for shape in ATTENTION[:6])


class PastCase:
    """New tokens, or candidates, after a cached history. Its unfilled room is NaN."""

    def __init__(self, shape, filled, tokens, dtype=torch.float32):
        random, longest = torch.Generator().manual_seed(0), filled + tokens

        def normal(*sizes):
            return torch.randn(sizes, generator=random).to(dtype)

        sizes = {"distance": longest + 1, "gap": GAP_BUCKETS}
        by = {name: normal(sizes[name]) for name in shape.form.biases}
        self.attention = attention.Attention(
            shape.form.kind, longest, by.get("distance"), by.get("gap")
        )
        self.qkv = (normal(3, tokens, shape.heads, shape.dim) * shape.dim**-0.25).unbind()
        stored = normal(2, 2, shape.heads, longest + 1, shape.dim) * shape.dim**-0.25
        stored[:, :, :, filled:] = torch.nan
        gaps = (torch.rand(longest + 1, generator=random) * 9).exp().long()
        times = 1_700_000_000 + gaps.cumsum(0) if shape.form.timed else None
        self.past = past.Past(stored, times, filled)

    def extend(self, kernels):
        self.past.write(1, *self.qkv[1:])
        return past.attend_new(self.attention, self.qkv, self.past, 1, kernels)

    def rank(self, kernels, counts):
        now = None if self.past.times is None else self.past.times[-len(counts) :]
        pasts = [replace(self.past, length=self.past.length // n) for n in (1, 1, 2)]
        return past.attend_pasts(self.attention, self.qkv, counts, now, pasts, 1, kernels)


def load(backend, groups, folder, fused=None, attention=(), precision="fp32", picked_widths=()):
    """Writes and imports `kernels_host.py` or `kernels_triton.py`."""
    path = folder / f"kernels_{backend}.py"
    path.write_text(
        render_kernels(groups, fused, attention, precision, picked_widths)[path.name],
        encoding="utf-8",
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fenced(tensor):
    """A copy with a border, which a write past either end would change."""
    storage = tensor.new_full((tensor.numel() + 256,), 7)
    return storage[128:-128].view_as(tensor).copy_(tensor)


def lose_masks(monkeypatch):
    """As Ascend does. Every lane must point into an argument given to the function returned."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    tensors, masked_load = [], InterpreterBuilder.create_masked_load

    def unmasked_load(builder, pointers, mask, *rest, **options):
        inside = [(pointers.data - np.uint64(t.data_ptr())) < t.nbytes for t in tensors]
        assert np.any(inside, axis=0).all()
        everywhere = TensorHandle(np.ones_like(mask.data), mask.dtype)
        return masked_load(builder, pointers, everywhere, *rest, **options)

    def watch(arguments):
        tensors.extend(filter(torch.is_tensor, tree_leaves(arguments)))

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", unmasked_load)
    return watch


class Arguments:
    """Random arguments for each kernel, one row or list for each length.

    Whatever the contract says is not read is wild: the items around the lists, the offsets of the
    empty lists of `reduce`, and the lists of the entries that `update` skips.
    """

    def __init__(self, group, lengths, seed):
        torch.manual_seed(seed)
        self.group, self.count = group, len(lengths)
        self.starts = torch.tensor([seed % 3, *lengths]).cumsum(0)
        self.slots = self.count + SPARE
        self.pitch = group.dim + (4 if group.dim % 4 == 0 else 1)

    def copy(self):
        source, target = self._rows(self.slots), self._rows(self.slots)
        return source, self._repeated(self.count), target, self._distinct()

    def gather(self):
        weights = self._rows(self.slots).weights
        return weights, self._repeated(self.count), self._flat(), self._distinct() * self.pitch

    def gather_sums(self):
        weights = self._rows(self.slots).weights
        return weights, self._lists(1), self._flat(), self._distinct() * self.pitch

    def pool(self):
        return self._flat(), self._lists(self.pitch), torch.randn(self.count, self.group.dim)

    def reduce(self):
        gradients = torch.randn(self.slots, self.group.dim)
        offsets = torch.where(self.starts.diff() > 0, self._distinct() * self.pitch, WILD)
        return gradients, self._lists(1), self._flat(), offsets

    def squared_norms(self):
        return self._flat(), self._lists(self.pitch), torch.randn(self.count)

    def update(self):
        lr, step = float(torch.rand(())), int(torch.randint(1, 9, ()))
        rows, scale = self._rows(self.slots), torch.rand(1)
        entries = torch.arange(self.count)
        skipped = (entries % 3 == 2) | (entries // 16 == 1)
        items, starts = arrivals = self._lists(self.pitch)
        items[starts[0] : starts[-1]][skipped.repeat_interleave(starts.diff())] = WILD
        index = torch.where(skipped, -1 - entries, self._distinct())
        keys = torch.randint(-(2**63), 2**63 - 1, (self.count,))
        keys = keys if self.group.rounding == "stochastic" else None
        return rows, index, self._flat(), arrivals, scale, lr, step, keys

    def _rows(self, count):
        weights = torch.randn(count, self.group.dim).to(DTYPES[self.group.dtype])
        return Rows(weights, torch.rand(count, self.group.state_width))

    def _flat(self):
        return torch.randn(self.slots * self.pitch - self.pitch + self.group.dim)

    def _lists(self, stride):
        first, stop = self.starts[[0, -1]].tolist()
        items = self._repeated(stop - first) * stride
        return Jagged(torch.nn.functional.pad(items, (first, 2), value=WILD), self.starts)

    def _repeated(self, count):
        return torch.randint(self.slots, (count,))

    def _distinct(self):
        return torch.randperm(self.slots)[: self.count]


def assert_equals_twin(tested, group, kernel, lengths, seed=0, watch=lambda arguments: None):
    arguments = getattr(Arguments(group, lengths, seed), kernel)()
    results = []
    for kernels in (tested, Twin(group)):
        copies = tree_map_only(torch.Tensor, fenced, arguments)
        watch(copies)
        getattr(kernels, kernel)(*copies)
        results.append(tree_map_only(torch.Tensor, lambda view: view._base, copies))
    # Sums shorter than a chunk run in list order, so all but squares and roots agree to the bit.
    tolerance = 2e-6 if kernel in ("squared_norms", "update") else 0
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
