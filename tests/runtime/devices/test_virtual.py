"""The virtual device notices each kind of fault that a CPU would hide."""

import importlib.util

import pytest
import torch

from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import DeviceError, DeviceWarning

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def move(source, target, read_step: tl.constexpr, write_step: tl.constexpr, lanes: tl.constexpr):
    lane, program = tl.arange(0, 4), tl.program_id(0)
    values = tl.load(source + program * read_step + lane)
    tl.store(target + program * write_step + lane % lanes, values)

@triton.jit
def gather(source, offsets, target):
    lane = tl.arange(0, 4)
    tl.store(target + lane, tl.load(source + tl.multiple_of(tl.load(offsets + lane), 4)))
"""


@pytest.fixture
def kernels(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "kernels.py").write_text(KERNELS)
    spec = importlib.util.spec_from_file_location("kernels", tmp_path / "kernels.py")
    spec.loader.exec_module(kernels := importlib.util.module_from_spec(spec))
    return kernels


@pytest.fixture
def device():
    device = VirtualDevice(kernels="host")
    with device.blocking():
        device.driver.take_waits()
        yield device


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x[:1].relu(), torch.arange(2.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.detach().numpy(),
    ],
)
def test_host_and_device_tensors_do_not_mix(device, misuse):
    x = torch.ones(3, device=device.location)
    assert (x * torch.tensor(2.0) + torch.arange(3, device=x.device)).cpu().tolist() == [2, 3, 4]
    with pytest.warns(DeviceWarning, match="on a real accelerator this would fail"):
        misuse(x)


def test_a_kernel_takes_no_host_tensor(device):
    class Kernels:
        def gather(self, *tensors): ...

    (kernels,) = device.bind([Kernels()])
    with pytest.warns(DeviceWarning, match="`gather` is given a tensor in host memory"):
        kernels.gather(torch.ones(1, device=device.location), (torch.ones(1),))


@pytest.mark.parametrize(
    "reads",
    [
        lambda x: int(x.sum()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.cpu(),
        lambda x: x.new_tensor([1]),
        lambda x: torch.repeat_interleave(x),
    ],
)
def test_whatever_makes_the_host_wait_is_counted(device, reads):
    x = torch.ones(3, dtype=torch.int64, device=device.location)
    torch.repeat_interleave(x.cumsum(0)[1:], output_size=5)
    assert not device.driver.take_waits()
    reads(x)
    assert device.driver.take_waits()


def test_a_pinned_result_is_rubbish_until_the_host_has_waited(device):
    pinned = torch.empty(2, pin_memory=True)
    earlier = device.current.record_event()
    pinned.copy_(torch.ones(2, device=device.location), non_blocking=True)
    earlier.synchronize()
    assert pinned.isnan().all()
    device.current.record_event().synchronize()
    assert pinned.tolist() == [1, 1]


def test_a_pinned_source_is_in_use_until_the_host_has_waited(device):
    pinned, target = torch.zeros(2, pin_memory=True), torch.empty(2, device=device.location)
    target.copy_(pinned, non_blocking=True)
    with pytest.warns(DeviceWarning, match="has not waited for its last copy"):
        target.copy_(pinned, non_blocking=True)


def test_an_upload_is_one_aligned_copy_that_the_host_does_not_wait_for(device):
    tensors = [torch.rand(3), torch.rand(2, 3).T, torch.empty(0, 5)]
    device.driver.take_waits()
    uploaded = device.indexing.upload(tensors)
    assert not device.driver.take_waits()
    assert len({tensor.untyped_storage().data_ptr() for tensor in uploaded}) == 1
    assert not any(tensor.is_cpu or tensor.data_ptr() % 16 for tensor in uploaded)
    torch.testing.assert_close(device.download(uploaded)(), tensors)


@pytest.mark.parametrize(
    ("in_place", "steps", "fault"),
    [
        (False, (4, 4, 4), None),
        (False, (5, 4, 4), "reads outside its tensors"),
        (False, (4, 5, 4), "writes outside its tensors"),
        (False, (4, 3, 4), "has a race: one program writes an address that another writes"),
        (True, (0, 4, 4), "has a race: one program reads an address that another writes"),
        (False, (4, 4, 2), "writes one address from two lanes"),
    ],
)
def test_a_kernel_may_neither_stray_nor_race(kernels, in_place, steps, fault):
    device = VirtualDevice()
    with device.blocking():
        source, _, target, _ = torch.arange(32.0, device=device.location).split(8)
        launch = kernels.move[(2,)]
        if fault is None:
            launch(source, target, *steps)
            assert target.tolist() == source.tolist()
        else:
            with pytest.raises(DeviceError, match=f"the kernel `move` {fault}"):
                launch(source, source if in_place else target, *steps)


def test_a_kernel_is_checked_in_a_backward_pass_too(kernels):
    device = VirtualDevice()
    with device.blocking():
        weights = torch.ones(8, device=device.location, requires_grad=True)
        weights.register_hook(lambda x: kernels.move[(2,)](x.clone(), torch.empty(8), 4, 3, 4))
        with pytest.raises(DeviceError, match="has a race"):
            weights.sum().backward()


def test_a_claim_of_alignment_must_be_true(kernels):
    """A GPU acts on it with 128-bit loads, which fault at any other address."""
    device = VirtualDevice()
    with device.blocking():
        source, target = torch.zeros(2, 16, device=device.location)
        offsets = torch.tensor([[8, 0, 0, 12], [8, 0, 6, 12]], device=device.location)
        kernels.gather[(1,)](source, offsets[0], target)
        with pytest.raises(DeviceError, match=r"`gather` wrongly claims .* multiples of 4"):
            kernels.gather[(1,)](source, offsets[1], target)
