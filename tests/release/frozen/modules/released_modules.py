"""The classes that released_layers names in `module(...)`."""

import torch
from torch import nn


class Tower(nn.Module):
    def __init__(self, widths, scale):
        super().__init__()
        self.out = nn.Linear(*widths)
        self.scale = scale

    def forward(self, vector, tokens):
        values, lengths = tokens
        sums = torch.stack([rows.sum(0) for rows in values.split(lengths.tolist())])
        return self.out(torch.cat([vector, sums], 1)) * self.scale


class Doubled(nn.Module):
    def forward(self, tokens):
        return tokens[0] * 2
