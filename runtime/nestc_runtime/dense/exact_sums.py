"""Sums and products that lose nothing, in float32 alone, since Ascend has no float64.

A number is held either as terms, float32s along the first dimension that add up to it, or as
fixed-point digits: small whole numbers, which float32 adds exactly over 2**14 micro-batches and
ranks. The digits reach from 2**-60 to 2**100.
"""

import torch
from torch import Tensor

DIGITS = 16
_FRACTION_DIGITS = 6
_DIGIT_BITS = 10
_BASE = 2.0**_DIGIT_BITS
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # float32's
_HALF_BITS = 12  # two numbers of this many bits have an exact product


def product(terms: Tensor, factor: Tensor) -> Tensor:
    """The terms of a number times a float32."""
    return (_halves(terms).unsqueeze(1) * _halves(factor.unsqueeze(0))).flatten(0, 1)


def to_digits(terms: Tensor) -> Tensor:
    """`[DIGITS, width]`, from `[terms, width]`."""
    digits = (terms.unsqueeze(1) / _units(terms.device)).trunc_()
    # A quotient past the limit has 0 as its last digit, and may have overflowed.
    digits[:, :-1].clamp_(-(_BASE**4), _BASE**4).fmod_(_BASE)
    return _carried(digits.sum(0))


def to_terms(digits: Tensor) -> Tensor:
    """Terms of which the largest is near the sum, so that adding them cancels nothing."""
    return _carried(_carried(digits)) * _units(digits.device)


def _halves(terms: Tensor) -> Tensor:
    high = (terms.view(torch.int32) & -(1 << _HALF_BITS)).view(torch.float32)
    return torch.cat([high, terms - high])


def _carried(digits: Tensor) -> Tensor:
    carries = (digits[:-1] / _BASE).round_()
    carried = digits.clone()
    carried[:-1].sub_(carries, alpha=_BASE)
    carried[1:].add_(carries)
    return carried


def _units(device: torch.device) -> Tensor:
    """Each digit's power of two, made from its bits: a copy to the device would wait for it."""
    lowest = (_EXPONENT_BIAS - _FRACTION_DIGITS * _DIGIT_BITS) << _MANTISSA_BITS
    step = _DIGIT_BITS << _MANTISSA_BITS
    bits = torch.arange(lowest, lowest + DIGITS * step, step, dtype=torch.int32, device=device)
    return bits.view(torch.float32).unsqueeze(1)
