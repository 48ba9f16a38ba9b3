import random

import numpy as np
import torch

from nestc_runtime.dense.seeds import seeded


def draw():
    return torch.rand(()).item(), np.random.random(), random.random()


def drawn(seed, name):
    with seeded(seed, name):
        return draw()


def test_draws_depend_on_the_seed_and_the_name_alone():
    first = drawn(0, "a")
    draw()
    assert drawn(0, "a") == first
    assert len({*first, *drawn(1, "a"), *drawn(0, "b"), *drawn(-1, "a")}) == 12


def test_the_global_generators_are_left_as_they_were():
    with seeded(0, "outer"):
        drawn(0, "inner")
        assert draw() == drawn(0, "outer")
