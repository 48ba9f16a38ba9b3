import pytest
import torch

from nestc_runtime.dense.products import dot_interaction, fm
from tests.support.micro_batches import assert_same_with_gradients


@pytest.mark.parametrize(("count", "width"), [(2, 1), (3, 4), (27, 16)])
def test_products_of_every_pair(count, width):
    torch.manual_seed(0)
    vectors = [torch.randn(5, width, requires_grad=True) for _ in range(count)]
    pairs = torch.triu_indices(count, count, 1).T.tolist()
    expected = torch.stack([(vectors[i] * vectors[j]).sum(1) for i, j in pairs], dim=1)
    close = {"atol": 1e-4, "rtol": 1e-5}
    assert_same_with_gradients(dot_interaction(vectors), expected, vectors, **close)
    assert_same_with_gradients(fm(vectors), expected.sum(1, keepdim=True), vectors, **close)


def test_fm_keeps_a_small_vector_beside_a_large_one():
    assert fm([torch.tensor([[1e4]]), torch.tensor([[1e-4]])]).item() == pytest.approx(1)
