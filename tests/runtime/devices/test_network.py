"""A lost rank is named, and an accelerator's collectives carry whatever the host gives them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nestc_runtime.devices import CpuDevice, VirtualDevice
from nestc_runtime.distributed.device_network import DeviceNetwork
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import NetworkError

DEVICES = pytest.mark.parametrize("device", [CpuDevice, lambda: VirtualDevice(kernels="host")])
# torch 2.7 frees a group with the GIL held, and waits there for a gloo thread that may need it.
NEVER_FREED = []


def on_networks(ranks, device, body, timeout=30):
    """A future for each rank's `body(network, group)`. The groups have stores, as torchrun's do."""
    store, joined = dist.HashStore(), threading.Barrier(ranks)

    def run(rank):
        group = dist.ProcessGroup(store, rank, ranks)
        gloo = dist.ProcessGroupGloo(store, rank, ranks, timedelta(seconds=30))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        groups[group] = "gloo", store
        NEVER_FREED.append(group)
        network = Network.join(device(), 30, group)
        network._timeout = timedelta(seconds=timeout)
        joined.wait()
        return body(network, group)

    groups = dist.distributed_c10d._world.pg_map
    with mock.patch.dict(groups), ThreadPoolExecutor(ranks) as pool:
        return [pool.submit(run, rank) for rank in range(ranks)]


def pass_on(network):
    """Each rank hears only from the next, so rank 0 never talks to rank 2."""
    sizes = [[int(peer == network.rank + side) for peer in range(3)] for side in (-1, 1)]
    for _ in range(3):
        network.exchange(torch.ones(sum(sizes[0])), sizes[0], torch.ones(sum(sizes[1])), sizes[1])


@DEVICES
@pytest.mark.parametrize("collective", [pass_on, lambda n: n.all_reduce(torch.ones(9))])
def test_every_rank_names_the_one_that_stalled(device, collective):
    outcomes = on_networks(3, device, lambda n, _: n.rank == 2 or collective(n), timeout=0.5)
    for outcome in outcomes[:2]:
        with pytest.raises(NetworkError, match=r"^rank 2 did not answer within 0.5 s; .*TIMEOUT"):
            outcome.result()


@DEVICES
def test_every_rank_names_the_one_that_died_and_nothing_more_is_sent(device):
    def body(network, group):
        if network.rank == 2:  # at a timeout gloo drops its connections, as death would
            group.recv([torch.empty(1)], 0, 5).wait(timedelta(milliseconds=1))
        with pytest.raises(NetworkError, match=r"^the connection to rank 2 was lost") as first:
            pass_on(network)
        with pytest.raises(NetworkError) as second:
            network.all_gather_text("again")
        assert second.value is first.value

    for outcome in on_networks(3, device, body)[:2]:
        outcome.result()


@pytest.mark.parametrize("given", ["0", "-1", "soon", "nan"])
def test_a_timeout_is_a_positive_number(given, monkeypatch):
    monkeypatch.setenv("NESTC_TIMEOUT", given)
    with pytest.raises(NetworkError, match=f"NESTC_TIMEOUT must be a positive .* not `{given}`"):
        Network.join()
    assert Network.join(timeout=float("inf")).size == 1


@DEVICES
def test_host_tensors_of_any_type_and_size_arrive(device):
    def tensors(rank):
        values = torch.arange(rank * 3.0).view(rank, 3) - 2**rank
        return [values.to(dtype) for dtype in (torch.int64, torch.bfloat16, torch.float64)]

    def body(network, _):
        total = torch.tensor([1 + 2.0**-40 * network.rank], dtype=torch.float64)
        network.all_reduce(total)
        gathered = [list(network.all_gather(tensor)) for tensor in tensors(network.rank)]
        return total.item(), gathered, network.all_gather_text("é" * network.rank)

    expected = [list(column) for column in zip(*map(tensors, range(3)), strict=True)]
    for outcome in on_networks(3, device, body):
        total, gathered, texts = outcome.result()
        assert (total, texts) == (3 + 3 * 2.0**-40, ["", "é", "éé"])
        torch.testing.assert_close(gathered, expected, rtol=0, atol=0)


@DEVICES
def test_an_empty_numpy_array_is_exchanged_though_it_has_no_stride(device):
    def body(network, _):
        given = torch.from_numpy(np.full(network.rank, 7))
        received = torch.from_numpy(np.empty(1 - network.rank, np.int64))
        network.exchange(given, [network.rank, 0], received, [0, 1 - network.rank])
        return received.tolist()

    assert [outcome.result() for outcome in on_networks(2, device, body)] == [[7], []]


def test_a_library_that_returns_zeros_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(
        DeviceNetwork, "_all_to_all", lambda self, a, b, receive, c, d: receive.zero_()
    )
    for outcome in on_networks(2, lambda: VirtualDevice(kernels="host"), lambda *_: None):
        with pytest.raises(NetworkError, match=r"all-to-all gave rank \d wrong values"):
            outcome.result()


@DEVICES
@pytest.mark.parametrize("sizes", [[2, 0, 1, 3, 0, 0, 5], [0] * 4, [0, 9, 0]], ids=str)
def test_a_gather_joins_tensors_of_any_lengths_in_rank_order(device, sizes, monkeypatch):
    monkeypatch.setattr("nestc_runtime.distributed.device_network._FREE_PADDING", 0)
    given = torch.arange(2.0 * sum(sizes)).view(-1, 2).split(sizes)
    for outcome in on_networks(len(sizes), device, lambda n, _: n.all_gather(given[n.rank])):
        torch.testing.assert_close(outcome.result(), given, rtol=0, atol=0)
