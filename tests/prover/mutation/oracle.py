"""Batches for the probe program, and the plain PyTorch loop that says what they should teach it."""

from collections import deque

import torch
from torch.nn import functional

from tests.support.plans import DENSE_LR, INPUTS, MOMENTUM, SPARSE_EPS, SPARSE_LR

SAMPLES = 16
TOLERANCE = 1e-5
_KEYS_A_BATCH = 2 * SAMPLES + 2


def batches_with_keys_in(used, steps):
    """Keys that exactly those steps use, in every micro-batch and rank. No other comes twice."""
    generator, places = torch.Generator().manual_seed(0), torch.arange(SAMPLES)

    def batch(step):
        fresh = (step + 1) * _KEYS_A_BATCH
        first = 0 if step in used else fresh
        return {
            "own": first + places,
            "common": first + SAMPLES + places % 2,
            "other": fresh + SAMPLES + 2 + places,
            "label": torch.randn(SAMPLES, generator=generator),
        }

    return [batch(step) for step in range(steps)]


def batches_with_all_patterns(steps, seed):
    """Each key is in about half of the steps, at random."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {name: torch.randint(4 * SAMPLES, (SAMPLES,), generator=generator) for name in INPUTS}
        | {"label": torch.randn(SAMPLES, generator=generator)}
        for _ in range(steps)
    ]


class TooStale(Exception):
    """The model was given a row that is none of the versions allowed."""


def plain_loop(first_weights, batches, clip_norm=None, staleness=0, seen=None, evict_after=None):
    """Yields each step's loss and weights.

    A bound on staleness allows many results. So with one, the loop is told which rows the model
    was given, `seen[step]`; it checks each against the bound, and then uses the same.
    An evicted row of table `a` starts anew in every version, and no other row does.
    """
    weights = {name: value.clone().requires_grad_() for name, value in first_weights.items()}
    tables, layer = [weights["a.weight"], weights["b.weight"]], ["guess.weight", "guess.bias"]
    optimizers = [
        torch.optim.Adagrad(tables, lr=SPARSE_LR, eps=SPARSE_EPS),
        torch.optim.SGD([weights[name] for name in layer], lr=DENSE_LR, momentum=MOMENTUM),
    ]
    versions = deque(maxlen=staleness + 1)
    last_used = torch.zeros(len(tables[0]), dtype=torch.int64)

    @torch.no_grad()
    def evict(step):
        gone = step - last_used > evict_after
        for table in (tables[0], *(version[0] for version in versions)):
            table[gone] = first_weights["a.weight"][gone]
        optimizers[0].state[tables[0]]["sum"][gone] = 0

    for step, batch in enumerate(batches):
        versions.append([table.detach().clone() for table in tables])
        rows = _look_up(tables, batch)
        if staleness:
            allowed = torch.stack([_look_up(version, batch) for version in versions])
            if not ((allowed - seen[step]).abs().amax(-1) <= TOLERANCE).any(0).all():
                raise TooStale
            rows = rows + (seen[step] - rows).detach()
        guess = functional.linear(rows.flatten(1).tanh(), *(weights[name] for name in layer))
        loss = functional.mse_loss(guess[:, 0], batch["label"])
        loss.backward()
        if clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if evict_after:
            last_used[torch.cat([batch[name] for name in INPUTS])] = step
            evict(step + 1)
        yield loss.item(), {name: value.detach().clone() for name, value in weights.items()}


def _look_up(tables, batch):
    """`[samples, lookups, dim]`, in the program's order."""
    return torch.stack([table[batch[name]] for table in tables for name in INPUTS], 1)
