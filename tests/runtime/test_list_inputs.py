"""`stride`, and lists of floats: the same in a batch, a file and generated data."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

from nestc_dsl import ProgramError, parse
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.errors import BatchError
from tests.support.next_item import BALANCED, PLAIN
from tests.support.ranks import build, on_ranks
from tests.support.reference import shares

PROGRAM = """
pipeline lists
input seen    : ids(max = 4, stride = 3)
input watched : floats(max = 4, stride = 3, missing = 0.25)
input liked   : floats(max = 4)
table items (rows = 20, dim = 2)
graph { logit = linear(items[seen] * watched, 1) }
loss bce(logit, liked)
output times  = watched
output rows   = items[seen]
output bucket = items[bucketize(watched, [0, 2.5])]
"""
RANKER = Path(__file__).parents[2] / "benchmarks" / "serving" / "ranker.nest"


@pytest.fixture(scope="module")
def trainer():
    with build(PROGRAM).Trainer() as trainer:
        yield trainer


def test_a_long_list_loses_the_smallest_multiple_of_its_stride(trainer, tmp_path):
    lists = [list(range(length)) for length in range(10)]
    kept = [each[drop:] for each, drop in zip(lists, [0] * 5 + [3] * 3 + [6] * 2, strict=True)]
    ids = torch.tensor([x for each in kept for x in each])
    cells = [(" ".join(map(str, x)), " ".join(str(n - 0.5) for n in x)) for x in lists]
    (tmp_path / "a.csv").write_text("seen,watched\n" + "".join(f"{a},{b}\n" for a, b in cells[1:]))
    spec, weights = trainer.spec, trainer.state_dict()["items.weight"]
    read = FileData(str(tmp_path / "a.csv"), spec.inputs, spec.inputs_of(spec.predict), Share(16))
    given = trainer.collate([{"seen": x, "watched": [n - 0.5 for n in x]} for x in lists])
    for outputs in trainer.predict([given, *read.batches()]):
        assert outputs["rows"][1].tolist()[-9:] == list(map(len, kept[1:]))
        assert torch.equal(outputs["rows"][0], weights[ids])
        assert torch.equal(outputs["times"][0], ids[:, None] - 0.5)
        assert torch.equal(outputs["bucket"][0], weights[(ids > 0).long() + (ids > 2)])


def batch(watched=(1.0, 2.0), liked=(0.0, 1.0)):
    columns = {"seen": (1, 2), "watched": watched, "liked": liked}
    return {name: (torch.tensor(x), torch.tensor([len(x)])) for name, x in columns.items()}


def test_a_missing_float_is_replaced(trainer):
    (outputs,) = trainer.predict([batch(watched=(torch.nan, 3.0))])
    assert outputs["times"][0].tolist() == [[0.25], [3.0]]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (batch(liked=(0.0, torch.nan)), "`liked` has nan in token 1"),
        (batch(liked=(2.0, 0.0)), "`liked` has 2.0 in token 0, but a label must be from 0 to 1"),
        (batch(liked=(1.0,)), "their lengths differ in sample 0"),
        (batch() | {"liked": torch.ones(1)}, "`liked` is a list of floats"),
    ],
)
def test_a_wrong_list_of_floats_is_named(trainer, wrong, cause):
    with pytest.raises(BatchError, match=cause):
        list(trainer.train([wrong]))


@pytest.mark.parametrize(
    "declaration",
    ["floats", "floats(3, max = 3)", "floats(3, stride = 2)", "ids(max = 3, stride = 4)"],
)
def test_a_wrong_declaration_is_refused(declaration):
    with pytest.raises(ProgramError, match=r"`floats` needs either|`stride` needs a `max`"):
        parse(f"pipeline a\ninput x : {declaration}\ninput y : float\nloss mse(y, y)")


@pytest.mark.slow
def test_the_ranker_trains_alike_under_any_schedule_and_learns():
    text = RANKER.read_text().replace("adam(lr = 0.002)", "sgd(lr = 0.1)")
    results = []
    for schedule, ranks in [(PLAIN, 1), (BALANCED, 2)]:
        package = build(text, LONGEST=256, batch=4, **schedule)
        data = GeneratedData(
            import_module(".spec", package.__name__).SPEC, Share(4), seed=0
        ).batches()
        own = shares([next(data) for _ in range(4)], ranks)

        def body(trainer, own=own):
            losses = [float(step.loss) for step in trainer.train(own[trainer.rank])]
            return losses, trainer.evaluate(own[trainer.rank])["auc"], trainer.state_dict()

        results.append(on_ranks(package, ranks, body)[0])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert results[0][1] > 0.55
