"""The attention kernels, under Triton's interpreter, against the PyTorch twin in float64."""

from dataclasses import replace

import pytest
import torch

from nestc_runtime.dense.lists import Lists
from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.sequences.attention import Attention, Timeline, attend
from nestc_runtime.spec import GAP_BUCKETS
from tests.codegen.kernels.samples import ATTENTION, load, lose_masks
from tests.support.saved_tensors import saved_bytes

pytest.importorskip("triton")

LONGEST = 70
LENGTHS = [0, LONGEST, 1, 0, 32, 3]  # 70 is two tiles and a rest, and 32 exactly one
EPOCH = 1_700_000_000  # float32 counts in steps of 128 here
TIMED = [shape for shape in ATTENTION[:6] if shape.form.timed]


def label(shape):
    return f"{shape.form.name}-{shape.heads}x{shape.dim}"


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    interpreter.switch_on()
    folder = tmp_path_factory.mktemp("attention")
    return load("triton", [], folder, attention=ATTENTION, precision="bf16")


class Case:
    def __init__(self, module, shape, lengths):
        torch.manual_seed(0)
        self.kind, tokens = shape.form.kind, sum(lengths)
        self.qkv = torch.randn(tokens, 3, shape.heads, shape.dim) * shape.dim**-0.25
        self.names, sizes = shape.form.biases, {"distance": LONGEST, "gap": GAP_BUCKETS}
        self.biases = [torch.randn(sizes[name]) for name in self.names]
        self.gradient = torch.randn(tokens, shape.form.channels * shape.heads * shape.dim)
        times = EPOCH + (torch.rand(tokens) * 9).exp().long().cumsum(0)
        lists = Lists(torch.tensor(lengths))
        self.twin = Timeline(lists, times if shape.form.timed else None)
        self.kernels = module.ATTENTION

    def forward(self, kernels, qkv, *biases):
        timeline, by = (
            replace(self.twin, kernels=kernels),
            dict(zip(self.names, biases, strict=True)),
        )
        attention = Attention(self.kind, LONGEST, by.get("distance"), by.get("gap"))
        return attend(attention, *qkv.unbind(1), timeline)

    def results(self, kernels, dtype=torch.float32):
        """The output, and the gradients of q, k, v and each bias."""
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (self.qkv, *self.biases)]
        out = self.forward(kernels, *leaves)
        d_qkv, *d_biases = torch.autograd.grad(out, leaves, self.gradient.to(out.dtype))
        return [out.detach(), *d_qkv.unbind(1), *d_biases]

    def compare(self, tolerance=2e-6):
        found, expected = self.results(self.kernels), self.results({}, torch.float64)
        for ours, theirs in zip(found, expected, strict=True):
            largest = float(theirs.abs().max()) if theirs.numel() else 0
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance * largest)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ATTENTION, ids=label)
def test_with_no_race_and_no_access_out_of_bounds(module, shape, monkeypatch):
    """A virtual device checks a forward pass so, but cannot see into a backward one."""
    monkeypatch.setattr(interpreter, "is_active", lambda: True)
    monkeypatch.setattr(interpreter, "require_on_device", lambda kernel, tensors: None)
    Case(module, shape, LENGTHS).compare()


@pytest.mark.slow
@pytest.mark.parametrize("shape", ATTENTION, ids=label)
def test_in_bfloat16(module, shape):
    """The inputs are exact in bfloat16, so only the weights and the results are rounded."""
    case = Case(module, shape, [LONGEST, 0, 3])
    case.qkv, case.gradient = case.qkv.bfloat16().float(), case.gradient.bfloat16().float()
    case.kernels = module.training_attention(torch.device("cpu"))
    assert case.forward(case.kernels, case.qkv, *case.biases).dtype == torch.bfloat16
    case.compare(tolerance=2**-7)


@pytest.mark.parametrize("shape", TIMED, ids=label)
def test_with_few_programs_and_no_mask_on_any_load(module, shape, monkeypatch):
    watch, launch = lose_masks(monkeypatch), module.launch_attention
    monkeypatch.setattr(module, "settings_for", lambda device: (2, {}))
    monkeypatch.setattr(module, "launch_attention", lambda *x: (watch(x), launch(*x)))
    Case(module, shape, [2, 0, 33]).compare()


@pytest.mark.parametrize("shape", TIMED, ids=label)
def test_with_no_token(module, shape):
    Case(module, shape, [0, 0]).compare()


@pytest.mark.parametrize("shape", TIMED, ids=label)
def test_gaps_of_any_size_and_sign_and_scores_that_overflow_exp(module, shape):
    case = Case(module, shape, [9])
    case.twin.times[:] = torch.tensor([0, 0, 2, 1, -(2**62), 2**62 - 1, 2**24 + 1, 3 * 2**40, 7])
    if shape.form.normalized:  # which passes on the rounding of its scores: 2**-17, at 200
        case.biases[0] += 200
        case.compare(tolerance=2**-15)
    else:
        case.biases[0][:2] = torch.tensor([200.0, -200.0])
        case.compare()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("shape", TIMED, ids=label)
def test_a_broken_list_reaches_no_other(module, shape):
    case = Case(module, shape, [2, 5, 3])
    case.qkv[2:7] = torch.nan
    for result in case.results(case.kernels)[:4]:
        assert result.flatten(1).isfinite().all(1).tolist() == [True] * 2 + [False] * 5 + [True] * 3


def test_only_the_inputs_are_kept_for_the_gradient(module):
    case = Case(module, ATTENTION[0], [LONGEST])
    leaves = [each.requires_grad_() for each in (case.qkv, *case.biases)]
    assert saved_bytes(lambda: case.forward(case.kernels, *leaves)) == sum(x.nbytes for x in leaves)
