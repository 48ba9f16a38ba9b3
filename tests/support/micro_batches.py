"""Micro-batches built by hand, to run a dense graph without the rest of the runtime."""

import torch

from nestc_runtime.dense.graph import MicroBatch


def placed(places, step=0, statistics=None):
    """A micro-batch that says only where its samples lie."""
    return MicroBatch({}, {}, [], [], torch.as_tensor(places), step, statistics or {})


def assert_same_with_gradients(found, expected, leaves, **tolerance):
    torch.testing.assert_close(found, expected, **tolerance)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (
        torch.autograd.grad(value, leaves, weights, materialize_grads=True, retain_graph=True)
        for value in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, **tolerance)
