"""Draws a step's negatives at prefetch, so that their rows travel like any others.

A draw depends only on the seed and the step, and so is the same on every rank. Where each sample
or token has negatives of its own, the draw is the pool from which the dense pass picks them.
"""

from dataclasses import replace

import numpy as np
import torch

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.hashing import bucket
from nestc_runtime.dense.seeds import derive
from nestc_runtime.spec import Draw, Pass


def with_negatives(columns: Columns, needs: Pass, seed: int, step: int) -> Columns:
    return replace(
        columns,
        drawn={draw.name: torch.from_numpy(drawn_ids(draw, seed, step)) for draw in needs.draws},
    )


def drawn_ids(draw: Draw, seed: int, step: int) -> Ints:
    """Uniform, with replacement."""
    if draw.count is None:
        return np.arange(draw.rows)
    ids: Ints = bucket(np.arange(draw.count) + (derive(draw.name, seed, step) >> 1), draw.rows)
    return ids
