"""Modules as users write them, sound and unsound."""

import random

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


class Hidden(nn.Module):
    """Does something, sound or not, before a layer or a gate that may start at zero."""

    def __init__(self, habit, start="layer", width=4):
        super().__init__()
        self.habit = getattr(Hidden, habit)
        self.out = nn.Linear(width, width)
        self.gate = nn.Parameter(torch.tensor(float(start != "gate")))
        if start == "layer":
            nn.init.zeros_(self.out.weight)

    def forward(self, x):
        return self.gate * self.out(self.habit(self, x))

    def standardizes(self, x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    def pairs(self, x):
        return x + x[(torch.arange(len(x)) ^ 1).clamp(max=len(x) - 1)]

    def centres_gradients(self, x):
        return x - (x.mean(0) - x.mean(0).detach())

    def drops(self, x):
        return functional.dropout(x, 0.1, self.training)

    def skips_seldom(self, x):
        return x * (random.random() > 0.1)

    def drops_gradients(self, x):
        return x.detach() + functional.dropout(x - x.detach(), 0.5)

    def normalizes(self, x):
        return functional.layer_norm(x, x.shape[1:])

    def asserts(self, x):
        assert x.abs().max() <= 1
        return x

    def cancels(self, x):
        return x.softmax(1).sum(1, keepdim=True).expand_as(x)

    def centres_once_trained(self, x):
        return x - x.mean(0) if self.gate > 3 else x


class OverFields(nn.Module):
    """Attention among the fields of each sample."""

    def __init__(self, d_model, **options):
        super().__init__()
        self.width = d_model
        layers = (nn.TransformerEncoderLayer(d_model, batch_first=True, **options) for _ in "123")
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.view(len(x), -1, self.width)).flatten(1)


class Steep(nn.Module):
    """Adds `w` to its first argument. The gradient of one of them grows by `10**digits`."""

    def __init__(self, of):
        super().__init__()
        self.of, self.w = of, nn.Parameter(torch.zeros(4))

    def forward(self, x, digits):
        factor = torch.where(digits < 0, torch.nan, 10**digits)
        terms = {"rows": x, "w": self.w.expand_as(x)}
        if torch.is_grad_enabled() and terms[self.of].requires_grad:
            terms[self.of].register_hook(lambda gradient: gradient * factor)
        return sum(terms.values())


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([1.0, 0.0, 1.0, 1.0]))

    def forward(self, x):
        return (self.w * x.abs()).sqrt()


class Folded(nn.Module):
    def forward(self, x):
        return x.view(len(x), 2, x.shape[1] // 2).sum(1)


class RowByRow(nn.Module):
    def __init__(self, above=0):
        super().__init__()
        self.above = above

    def forward(self, x):
        return torch.stack([row.cumsum(0) for row in x]) if len(x) > self.above else x.cumsum(1)
