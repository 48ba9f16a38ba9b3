"""What a user's cached prefix is computed from, and how much memory it takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nestc_runtime.batches.columns import Columns
from nestc_runtime.serving.protocol import Array
from nestc_runtime.serving.samples import contents, lengths_of, only
from nestc_runtime.spec import Pass, Spec

_BOOKKEEPING_BYTES = 4096  # of the key and the Python objects around one user's tensors
_PAGE = 32  # tokens


def room_for(tokens: int) -> int:
    """A prefix has some room to spare, so that a few new events need no copy of it."""
    return (tokens // _PAGE + 1) * _PAGE


@dataclass(frozen=True)
class History:
    """One sample's inputs to the program's prefixes."""

    sample: Columns
    values: Mapping[str, Array]  # by input
    growing: frozenset[str]  # the lists to which new events are added
    tokens: Mapping[str, int]  # by block
    bytes: int  # that its entry in the cache takes

    @property
    def length(self) -> int:
        return sum(self.tokens.values())

    def continues(self, earlier: "History") -> bool:
        """Whether this is the earlier one, perhaps with new events at its end."""
        return all(
            np.array_equal(self.values[name][: len(old) if name in self.growing else None], old)
            for name, old in earlier.values.items()
        )


class Histories:
    """Finds the `History` in a program's samples."""

    def __init__(self, spec: Spec) -> None:
        self._prefixes = spec.prefixes
        passes = [spec.passes[prefix.extend] for prefix in spec.prefixes]
        self.needs = Pass(
            inputs=tuple(dict.fromkeys(name for each in passes for name in each.inputs)),
            lookups=tuple(lookup for each in passes for lookup in each.lookups),
            aligned=tuple(pair for each in passes for pair in each.aligned),
        )
        """What a signal must give."""
        read_whole = {
            name
            for prefix, each in zip(spec.prefixes, passes, strict=True)
            for name in each.inputs
            if name not in prefix.lists
        }
        self._growing = frozenset(self.needs.inputs) - read_whole

    def of(self, sample: Columns) -> History:
        values = contents(sample, self.needs.inputs)
        tokens = {x.block: int(lengths_of(sample, x.tokens)[0]) for x in self._prefixes}
        size = sum(room_for(tokens[x.block]) * x.token_bytes for x in self._prefixes)
        size += sum(each.nbytes for each in values.values()) + _BOOKKEEPING_BYTES
        return History(only(sample, values), values, self._growing, tokens, size)
