"""What the dense pass launches on a device. These are counts on `virtual`, made without a GPU."""

import inspect
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path

import pytest
import torch

from nestc_codegen.kernels.attention import Attention, Form
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.sequences.blocks import Transformer
from nestc_runtime.sequences.softmax import SampledSoftmax
from tests.codegen.kernels.samples import load
from tests.support.micro_batches import placed
from tests.support.ranks import build
from tests.support.recording import Recorder

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]


def batches(trainer, samples, count):
    return islice(GeneratedData(trainer.spec, Share(samples, 0, 1, 1), seed=0).batches(), count)


def second_dense_pass(text, samples, monkeypatch, **settings):
    recorder = Recorder(monkeypatch, run_kernels=False)
    recorder.watch_dense_passes(monkeypatch)
    package = build(text, batch=samples, micro_batches=1, lookahead=0, **settings)
    with package.Trainer(device=VirtualDevice()) as trainer:
        for batch in batches(trainer, samples, 2):
            recorder.launches.clear()
            list(trainer.train([batch]))
    poisoning = "fill_"  # of freed memory, which only the virtual device does
    return [launch.name for launch in recorder.launches if launch.name != poisoning]


@pytest.mark.slow
@pytest.mark.parametrize(("autocast", "most"), [("false", 57), ("true", 79)])
def test_multihot_s_fused_dense_pass_takes_few_launches(autocast, most, monkeypatch):
    """One of those counted, which finds the samples' places, is the host's own."""
    text = (ROOT / "benchmarks/programs/multihot.nest").read_text().replace("100_000", "100")
    launches = second_dense_pass(text, 64, monkeypatch, fuse="true", autocast=autocast)
    assert sum(name.startswith("fused_") for name in launches) == 12
    assert launches[-3:] == ["aminmax", "abs_", "mul_"]  # the bound on the rows' gradients
    assert len(launches[:-3]) <= most, " ".join(launches)


@pytest.mark.slow
@pytest.mark.parametrize("per", [None, "step", "sample", "token"])
def test_a_transformer_or_a_sampled_softmax_takes_as_few_for_100_000_tokens_as_for_100(
    per, monkeypatch, tmp_path
):
    """Both passes, of one layer, or of a loss with 16 negatives."""
    device, width = VirtualDevice(), 16
    shape = Attention(Form("softmax", timed=False), heads=2, dim=width // 2)
    kernels = load("triton", [], tmp_path, attention=[shape], picked_widths=[width])
    recorder, counts = Recorder(monkeypatch, run_kernels=False), []
    for samples in (1, 1000):
        on_host = torch.tensor([100, 200, 1, 99] * samples)[:samples]
        with device.blocking():
            lists = Lists(Lengths(on_host.to(device.location), on_host))
            x = torch.ones(lists.tokens, width, device=device.location, requires_grad=True)
            batch = placed(torch.arange(samples, device=device.location))
            batch = replace(batch, attention=kernels.ATTENTION, picks=kernels.PICKS)
            block = Transformer(width, 0, "block", longest=200, layers=1, heads=2, dropout=0)
            block, ids = block.to(device.location), lists.positions
            recorder.launches.clear()
            with recorder.recording():
                if per is None:
                    block(x, batch, lists).sum().backward()
                else:
                    loss = SampledSoftmax(0, "loss", negatives=16, temperature=0.1, per=per)
                    loss(x, (x, ids), (x[:100], ids[:100]), batch, lists).backward()
        counts.append(len(recorder.launches))
    assert counts[0] == counts[1] < 200


def specialization(module, launch):
    """What Triton compiles a kernel anew for: types, constants, and multiples of 16 or a 1."""
    kernel = getattr(module, launch.name)
    declared = inspect.signature(kernel.fn).parameters.values()
    key = [launch.name]
    for parameter, given in zip(declared, launch.arguments, strict=True):
        fixed = parameter.name not in kernel.kwargs["do_not_specialize"]
        if "constexpr" in str(parameter.annotation):
            key.append(given)
        elif torch.is_tensor(given):
            key.append((given.dtype, fixed and given.data_ptr() % 16 == 0))
        elif isinstance(given, int):
            key.append(fixed and (given == 1, given % 16 == 0))
    return tuple(key)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "autocast"), [(18, "false"), (12, "true")])
def test_no_kernel_is_compiled_after_the_warm_up(dim, autocast, monkeypatch):
    """At odd widths and counts, slices of rows begin on every boundary."""
    text = (ROOT / "tests/codegen/fusion/fusions.nest").read_text().replace("12", str(dim))
    package = build(text, autocast=autocast, micro_batches=3, batch=7)
    module = import_module(f"{package.__name__}.kernels_triton")
    recorder = Recorder(monkeypatch, run_kernels=False)
    with recorder.recording(), package.Trainer(device=VirtualDevice()) as trainer:
        warmed = {specialization(module, x) for x in recorder.launches if hasattr(module, x.name)}
        recorder.launches.clear()
        for samples in (7, 3, 33):
            list(trainer.train(batches(trainer, samples, 1)))
    used = {specialization(module, x) for x in recorder.launches if hasattr(module, x.name)}
    assert len(used) > 20
    assert not used - warmed
