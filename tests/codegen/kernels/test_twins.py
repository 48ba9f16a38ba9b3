"""The twins' optimizers against torch's own."""

import pytest
import torch

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.tables.kernels import Rows
from tests.codegen.kernels.samples import group
from tests.support.twins import Twin

TORCH = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
STEPS = ([0, 1, 2], [2, 3], [0, 3], [1])  # rows come, go and come back


def train_twin(group, weights, gradients):
    initial = [state.initial for state in group.state for _ in range(state.width)]
    table = Rows(weights.clone(), torch.tensor(initial).repeat(len(weights), 1))
    for step, (used, gradient) in enumerate(zip(STEPS, gradients, strict=True), start=1):
        arrivals = Jagged(torch.arange(len(used)) * group.dim, torch.arange(len(used) + 1))
        lr = group.optimizer.options["lr"]
        index = torch.tensor(used)
        Twin(group).update(table, index, gradient.view(-1), arrivals, torch.ones(1), lr, step)
    return table


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("optimizer", "like", "dim"),
    [*((name, name, 5) for name in TORCH), ("rowwise_adagrad", "adagrad", 1)],
)
def test_twin_equals_torch(optimizer, like, dim):
    torch.manual_seed(0)
    tested = group(optimizer, dim)
    weights = torch.randn(4, dim)
    gradients = [torch.randn(len(used), dim) for used in STEPS]
    table = train_twin(tested, weights, gradients)

    reference = TORCH[like]([weights], **tested.optimizer.options)
    for used, gradient in zip(STEPS, gradients, strict=True):
        weights.grad = torch.sparse_coo_tensor([used], gradient, weights.shape)
        reference.step()

    torch.testing.assert_close(table.weights, weights)
    columns = table.state.split([state.width for state in tested.state] or [0], dim=1)
    for state, values in zip(tested.state, columns, strict=False):
        torch.testing.assert_close(values, reference.state[weights][state.name])


def test_rowwise_adagrad_divides_by_the_root_of_the_mean_square():
    rows = Rows(torch.zeros(1, 2), torch.tensor([[11.0]]))
    gradient, arrivals = torch.tensor([1.0, 7.0]), Jagged(torch.tensor([0]), torch.tensor([0, 1]))
    Twin(group("rowwise_adagrad", 2, eps=2.0)).update(
        rows, torch.tensor([0]), gradient, arrivals, torch.ones(1), 4, 1
    )
    assert rows.state.tolist() == [[36.0]]
    assert rows.weights.tolist() == [[-0.5, -3.5]]
