"""Modules as users write them, sound and unsound."""

import torch
from torch import nn
from torch.nn import functional


class Tower(nn.Module):
    """Scores a sample's vector beside the sum of its tokens."""

    def __init__(self, widths, scale=1.0, **notes):
        super().__init__()
        self.out = nn.Linear(*widths)
        self.given = {"widths": widths, **notes}
        self.scale = scale
        self.calls = 0

    def forward(self, vector, tokens):
        self.calls += 1
        values, lengths = tokens
        sums = torch.stack([rows.sum(0) for rows in values.split(lengths.tolist())])
        return self.out(torch.cat([vector, sums], 1)) * self.scale


class Doubled(nn.Module):
    def forward(self, tokens):
        return tokens[0].mul_(2)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Noisy(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5, self.training)


class Normalized(nn.Module):
    def forward(self, x):
        return functional.batch_norm(x, None, None, training=True)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.seen += len(x)
        return x


class Calibrated(nn.Module):
    """Its extra state is whatever a test has put in `Calibrated.state`."""

    state = None

    def __init__(self):
        super().__init__()
        self.own = Calibrated.state

    def forward(self, x):
        return x * self.own["scale"] if isinstance(self.own, dict) else x

    def get_extra_state(self):
        return self.own

    def set_extra_state(self, state):
        self.own = state
