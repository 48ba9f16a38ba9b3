"""Measures what autograd keeps for the backward pass."""

import torch


def saved_bytes(forward):
    """Of the storages that `forward()` saves, each counted once."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values())
