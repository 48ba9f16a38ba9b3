from dataclasses import replace

import pytest
import torch
from torch import nn

from nestc_runtime.dense.batch_norm import BatchNorm
from nestc_runtime.dense.lists import Lists
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import DeviceWarning
from tests.support.micro_batches import assert_same_with_gradients, placed


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer_of(group, momentum=0.1):
    return BatchNorm(3, group, eps=1e-5, momentum=momentum)


def step(layer, x, micro_batches):
    totals = {layer: torch.zeros(layer.statistics_size)}
    results = [layer(x[places], placed(places, statistics=totals)) for places in micro_batches]
    layer.commit(totals[layer])
    return torch.cat(results)


def normalized(layer, run):
    spread = (run.var(0, correction=0) + 1e-5).sqrt()
    return (run - run.mean(0)) / spread * layer.weight + layer.bias


def test_one_run_equals_torch_in_training_and_evaluation():
    ours, theirs = layer_of(8), nn.BatchNorm1d(3)
    for _ in range(3):
        x = (torch.randn(8, 3) * 2 - 1).requires_grad_()
        assert_same_with_gradients(step(ours, x, [list(range(8))]), theirs(x), [x])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.eval()(x, placed(range(8))), theirs.eval()(x))


@pytest.mark.parametrize("micro_batches", [[[6, 4, 0, 3, 2, 5, 1]], [[5, 3, 4], [6], [0, 1, 2]]])
def test_runs_in_any_order_and_a_last_run_of_one(micro_batches):
    layer, whole = layer_of(3), nn.BatchNorm1d(3)
    nn.init.normal_(layer.weight)
    x = torch.randn(7, 3, requires_grad=True)
    order = [place for places in micro_batches for place in places]
    expected = torch.cat([normalized(layer, run) for run in x.split(3)])[order]
    found = step(layer, x, micro_batches)
    assert_same_with_gradients(found, expected, [x, *layer.parameters()], atol=1e-4, rtol=1e-4)
    whole(x)
    torch.testing.assert_close(dict(layer.named_buffers()), dict(whole.named_buffers()))


def test_tokens_are_normalized_over_their_runs():
    layer, x = layer_of(2), torch.randn(9, 3, requires_grad=True)
    batch = placed(range(6), statistics={layer: torch.zeros(layer.statistics_size)})
    found = layer(x, batch, Lists(torch.tensor([1, 3, 0, 0, 5, 0])))
    expected = torch.cat([normalized(layer, run) for run in x.split([4, 5])])
    assert_same_with_gradients(found, expected, [x])


@pytest.mark.parametrize(
    ("mean", "spread"), [(1e5, 1), (1e7, 2), (3, 1e12), (-1e9, 1e4), (0, 1e-5), (1e-3, 1e-6)]
)
def test_the_variance_survives_a_far_larger_mean(mean, spread):
    layer, x = layer_of(4, momentum=1.0), torch.randn(256, 3) * spread + mean
    step(layer, x, torch.arange(256).split(4))
    torch.testing.assert_close(layer.running_var, x.double().var(0).float(), rtol=1e-4, atol=0)


def test_the_statistics_of_thousands_of_ranks_add_up_exactly():
    layer, x = layer_of(8, momentum=1.0), torch.randn(4099, 3) + 54321
    totals = {layer: torch.zeros(layer.statistics_size)}
    layer(x, placed(range(len(x)), statistics=totals))
    layer.commit(totals[layer] * 12_289)  # more samples than float32 can count
    expected = x.double().var(0, correction=0).float()
    torch.testing.assert_close(layer.running_var, expected, rtol=1e-5, atol=0)


def test_it_needs_no_float64_which_the_virtual_device_refuses():
    device = VirtualDevice(kernels="host")
    with device.blocking():
        layer, x = layer_of(2), torch.randn(4, 3, device=device.location)
        totals = {layer: torch.zeros(layer.statistics_size, device=device.location)}
        for name, value in [*layer.named_buffers(), *layer.named_parameters()]:
            vars(layer)[name] = value.to(device.location)
        batch = placed(range(4), statistics=totals)
        layer(x, replace(batch, places=batch.places.to(device.location)))
        layer.commit(totals[layer])
        for widen in (x.double, lambda: x.to(torch.float64), lambda: x.sum(dtype=torch.float64)):
            with pytest.warns(DeviceWarning, match="float64 on the device"):
                widen()


def test_statistics_that_a_step_does_not_define_stay():
    layer = layer_of(2)
    layer.commit(torch.zeros(layer.statistics_size))
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())
    step(layer, torch.full((1, 3), 5.0), [[0]])
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0.5] * 3, [1] * 3)
