"""Marks for the cases of one test."""

import pytest


def slow_after(count, cases):
    """Cases for `parametrize`, of which `make test` runs only the first `count`."""
    return [
        pytest.param(*(case if type(case) is tuple else [case]), marks=pytest.mark.slow)
        if place >= count
        else case
        for place, case in enumerate(cases)
    ]
