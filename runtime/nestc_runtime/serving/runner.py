"""All the work that a server gives its model. One thread does it, a piece at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.batches.derived import with_derived
from nestc_runtime.checkpoints.loading import load_for_inference
from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.devices import Device
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.sequences.past import Past
from nestc_runtime.serving.cache import Pasts
from nestc_runtime.serving.protocol import Array
from nestc_runtime.serving.samples import History, joined, room_for, trimmed
from nestc_runtime.serving.signature import LENGTHS
from nestc_runtime.spec import RANK

Outputs = Mapping[str, Array]
_HOST = torch.device("cpu")


class Runner:
    """The weights of the newest checkpoint in a folder, whole on one rank."""

    def __init__(self, package: LoadedPackage, device: Device, folder: Path) -> None:
        self.spec = package.spec
        self.spills = device.location != _HOST
        """Whether the device has memory of its own."""
        self._model = ShardedModel(package, device, Network(), seed=0)
        self._mixes = self._model.spec.module_group > 1 or bool(self.spec.given_up)
        """Whether a module may mix samples, which must then all be of one request."""
        self.checkpoint = load_for_inference(self._model, folder)

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.steps

    def can_catch_up(self, newer: Checkpoint) -> bool:
        """Whether that checkpoint is this one and some increments."""
        bases = (link.manifest.sha256 for link in newer.chain())
        return self._model.unusable is None and self.checkpoint.manifest.sha256 in bases

    def catch_up(self, newer: Checkpoint) -> "Runner":
        """Applies its increments in place. If they are refused, nothing has changed."""
        self.checkpoint = load_for_inference(self._model, newer.folder, self.checkpoint)
        return self

    def predict(self, requests: Sequence[Columns]) -> list[Outputs]:
        """Each request's outputs, inferred in full."""
        if self._mixes and len(requests) > 1:
            return [self.predict([each])[0] for each in requests]
        return _split(self._model.compute("predict", joined(requests)), requests)

    def rank(self, requests: Sequence[Columns], pasts: Sequence[Pasts]) -> list[Outputs]:
        """The same for requests of one sample, against their prefixes."""
        if self._mixes and len(requests) > 1:
            return [self.rank([each], [own])[0] for each, own in zip(requests, pasts, strict=True)]
        by_block = {block: [each[block] for each in pasts] for block in pasts[0]}
        return _split(self._model.compute(RANK, joined(requests), by_block), requests)

    def extend(self, history: History, pasts: Pasts, stops: Mapping[str, int]) -> Pasts:
        """Brings the prefixes to the device, and computes each block's up to its stop."""
        device, extended = self._model.device, {}
        for prefix in self.spec.prefixes:
            block, past = prefix.block, pasts.get(prefix.block)
            tokens, stop = history.tokens[block], stops[block]
            room = room_for(tokens)
            with device.blocking():
                if past is None:
                    past = Past.empty(prefix, room, device.location)
                elif past.capacity != room or past.location != device.location:
                    past = past.copied(room, device.location)
                else:  # rankings of the shorter history may share the memory, but not the length
                    past = replace(past)
            if past.length < stop:
                new = trimmed(history.sample, prefix.lists, past.length, tokens - stop)
                new = with_derived(new, self.spec.passes[prefix.extend].derived)
                self._model.compute(prefix.extend, new, past)
            extended[block] = past
        return extended

    def spill(self, pasts: Pasts) -> Pasts:
        with self._model.device.blocking():
            return {block: past.copied(past.length, _HOST) for block, past in pasts.items()}


def _split(
    results: Mapping[str, Tensor | tuple[Tensor, Tensor]], requests: Sequence[Columns]
) -> list[Outputs]:
    outputs: list[dict[str, Array]] = [{} for _ in requests]
    for name, result in results.items():
        values, lengths = (result, None) if isinstance(result, Tensor) else result
        rows, counts = values.numpy(), None if lengths is None else lengths.numpy()
        sample = row = 0
        for own, request in zip(outputs, requests, strict=True):
            own_counts = None if counts is None else counts[sample : sample + request.samples]
            end = row + (request.samples if own_counts is None else int(own_counts.sum()))
            own[name] = rows[row:end]
            if own_counts is not None:
                own[name + LENGTHS] = own_counts.astype(np.int64, copy=False)
            sample, row = sample + request.samples, end
    return list(outputs)
