"""Which values of each metric `--keep-best` prefers."""

import pytest

from nestc.cli.train_options import best_metric
from nestc_dsl import parse
from nestc_dsl.operations import OPERATIONS

PROGRAM = """pipeline best
input item : id
input label : float
table items (rows = 10, dim = 4)
graph {
  logit = mlp(items[item], [1])
}
loss bce(logit, label)
metric m = %s
"""


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        ("auc(logit, label)", "max"),
        ("logloss(logit, label)", "min"),
        ("ne(logit, label)", "min"),
        ("mse(logit, label)", "min"),
        ("calibration(logit, label)", "one"),
        ("average(logit)", "min"),
    ],
)
def test_each_metric_has_its_own_direction_unless_one_is_given(metric, best):
    program = parse(PROGRAM % metric)
    assert best_metric("m", program) == ("m", best)
    assert best_metric("max:m", program) == ("m", "max")


def test_only_an_average_leaves_its_direction_unsaid():
    unsaid = [x.spelling for x in OPERATIONS.values() if x.role == "metric" and x.best is None]
    assert unsaid == ["average"]
