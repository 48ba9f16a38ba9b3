import numpy as np
import pytest

from nestc.traffic import zipf


def chances(rows, skew):
    weights = np.arange(1, rows + 1, dtype=np.float64) ** -skew
    return weights / weights.sum()


@pytest.mark.parametrize("skew", [0, 0.6, 1, 1.05, 2])
@pytest.mark.parametrize(("rows", "draws"), [(2, 3), (50, 20), (100_000, 1000), (100_000, 10**6)])
def test_bands_agree_with_the_sum_over_every_key(rows, draws, skew):
    exact = (1 - (1 - chances(rows, skew)) ** draws).sum()
    assert zipf(rows, skew).distinct(draws) == pytest.approx(exact, rel=1e-3)


def test_counts_agree_with_drawn_ids():
    rng, popularity = np.random.default_rng(0), zipf(100_000, 1.05)
    batch, other = (rng.choice(100_000, n, p=chances(100_000, 1.05)) for n in (40_000, 80_000))
    in_other = np.isin(np.unique(batch), other)
    assert popularity.distinct(40_000, 80_000) == pytest.approx(in_other.sum(), rel=0.03)
    assert popularity.distinct(40_000, unless=80_000) == pytest.approx((~in_other).sum(), rel=0.03)


def test_extremes():
    assert zipf(1, 1.05).distinct(5) == pytest.approx(1)
    assert zipf(1, 1.05).distinct(0) == zipf(1, 1.05).distinct(0, 5) == 0
    assert zipf(2**63, 0).distinct(1000) == pytest.approx(1000)
