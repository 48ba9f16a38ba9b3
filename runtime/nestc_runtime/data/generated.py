"""Made-up data that any program can learn, from its `Spec` alone.

Each sample is of one of two hidden kinds. Every input leans towards its sample's kind, so a model
can learn the labels from whichever inputs it reads, and the next token from those before.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from nestc_runtime.core.arrays import Ints
from nestc_runtime.data.shares import Batch, Share
from nestc_runtime.spec import Input, Spec

TRAINING_STEPS = 100
HELD_OUT_STEPS = 20
_ID_AGREEMENT = 0.85  # how often an id's parity is the kind
_LABEL_AGREEMENT = 0.95
_ANY_ID = 1 << 20  # bounds the ids of an input that nothing else bounds


class GeneratedData:
    """Fresh samples for each step of each epoch. Held-out ones are for `evaluate`."""

    def __init__(self, spec: Spec, share: Share, seed: int, held_out: bool = False) -> None:
        needs = spec.evaluate if held_out else spec.train
        self._inputs = spec.inputs_of(needs)
        self._limits = _id_limits(spec)
        self._leaders = _leaders(spec)
        self._share = share
        self._seed = seed
        self._held_out = held_out

    def estimated_steps(self) -> int:
        return HELD_OUT_STEPS if self._held_out else TRAINING_STEPS

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        for step in range(start, self.estimated_steps()):
            yield self._batch(np.random.default_rng([self._seed, self._held_out, epoch, step]))

    def _batch(self, random: np.random.Generator) -> Batch:
        """Draws the whole global batch, so that it is the same on any number of ranks."""
        kinds = random.integers(2, size=self._share.batch)
        places = self._share.of(len(kinds))
        mine = slice(places.start, places.stop)
        lengths = self._lengths(random)
        batch: Batch = {}
        for declared in self._inputs:
            name = declared.name
            if declared.is_list:
                own, limit = kinds.repeat(lengths[name]), self._limits[name]
                is_ids = declared.kind == "ids"
                values = _ids(random, own, limit) if is_ids else _floats(random, own, declared)
                tokens = slice(lengths[name][: mine.start].sum(), lengths[name][: mine.stop].sum())
                counts = torch.from_numpy(lengths[name][mine])
                batch[name] = torch.from_numpy(values[tokens]), counts
            elif declared.kind == "id":
                batch[name] = torch.from_numpy(_ids(random, kinds, self._limits[name])[mine])
            else:
                batch[name] = torch.from_numpy(_floats(random, kinds, declared)[mine])
        return batch

    def _lengths(self, random: np.random.Generator) -> dict[str, Ints]:
        lengths: dict[str, Ints] = {}
        for leader in dict.fromkeys(leader for leader, _ in self._leaders.values()):
            extra = {each: more for each, (its, more) in self._leaders.items() if its == leader}
            longest = max(min(each.size - more for each, more in extra.items()), 0)
            shortest = min(1 - min(extra.values()), longest)
            drawn = random.integers(shortest, longest + 1, self._share.batch)
            lengths |= {
                each.name: (drawn + more).clip(0, each.size) for each, more in extra.items()
            }
        return lengths


def _ids(random: np.random.Generator, kinds: Ints, limit: int) -> Ints:
    """Ids from 0 to limit - 1, where id k is about as frequent as 1 / (k + 1)."""
    skewed = np.exp(random.random(len(kinds)) * np.log(limit + 1)).astype(np.int64) - 1
    parity = kinds ^ (random.random(len(kinds)) > _ID_AGREEMENT)
    ids: Ints = np.minimum(skewed & ~1 | parity, limit - 1)
    return ids


def _floats(random: np.random.Generator, kinds: Ints, declared: Input) -> NDArray[np.float32]:
    """Labels are 0 or 1. Other floats are positive, and so safe to divide by or take logs of."""
    if declared.kind == "floats":
        kinds = kinds[:, None].repeat(declared.size, axis=1)
    if declared.label:
        return (kinds ^ (random.random(kinds.shape) > _LABEL_AGREEMENT)).astype(np.float32)
    return random.lognormal(0.5 * kinds - 0.5, 0.5).astype(np.float32)


def _id_limits(spec: Spec) -> Mapping[str, int]:
    rows = {table.name: table.rows or _ANY_ID for group in spec.groups for table in group.tables}
    uses = []
    for needs in (spec.train, spec.evaluate):
        uses += [(use.ids.input, rows[use.table]) for use in needs.lookups]
        uses += [(use.ids.input, use.classes) for use in needs.targets if use.classes]
    return {
        each.name: min((limit for name, limit in uses if name == each.name), default=_ANY_ID)
        for each in spec.inputs
    }


def _leaders(spec: Spec) -> Mapping[Input, tuple[Input, int]]:
    """For each list, the one that sets its length, and how many more tokens it has than that."""
    lists = {declared.name: declared for declared in spec.inputs if declared.is_list}
    leaders = {declared: (declared, 0) for declared in lists.values()}
    for a, b in spec.train.aligned + spec.evaluate.aligned:
        (kept, a_more), (merged, b_more) = leaders[lists[a.input]], leaders[lists[b.input]]
        shift = (a_more - a.drop_first - a.drop_last) - (b_more - b.drop_first - b.drop_last)
        for declared, (leader, more) in leaders.items():
            if leader == merged != kept:
                leaders[declared] = kept, more + shift
    return leaders
