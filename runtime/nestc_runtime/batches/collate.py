"""Makes a batch of samples, for a torch DataLoader, whose own way cannot join uneven lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestc_runtime.errors import BatchError
from nestc_runtime.spec import Input


@dataclass(frozen=True)
class Collate:
    """A sample is a dict from input name to a number, or to a list, array or tensor of them."""

    inputs: Sequence[Input]

    def __call__(
        self, samples: Sequence[Mapping[str, Any]]
    ) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
        given = [each for each in self.inputs if any(each.name in sample for sample in samples)]
        return {declared.name: _column(declared, samples) for declared in given}


def _column(
    declared: Input, samples: Sequence[Mapping[str, Any]]
) -> Tensor | tuple[Tensor, Tensor]:
    try:
        cells = [torch.as_tensor(sample[declared.name]) for sample in samples]
        if not declared.is_list:
            return torch.stack(cells)
        # torch takes an empty list for floats, which would turn all the ids into floats.
        values = torch.cat([cell if len(cell) else cell.long() for cell in cells])
        return values, torch.tensor([len(cell) for cell in cells])
    except KeyError:
        raise BatchError(f"only some samples have input `{declared.name}`") from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise BatchError(f"the samples' `{declared.name}` cannot be joined: {error}") from error
