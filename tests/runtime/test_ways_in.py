"""TorchRec's batches and weights, here as stand-ins with the same methods, and torch's loaders."""

import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils.data import DataLoader

from nestc_codegen.lower import lower
from nestc_dsl import parse
from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.data.hashing import bucket
from nestc_runtime.errors import BatchError, StateError
from tests.support.ranks import build
from tests.support.resumable import PROGRAM, assert_same


@dataclass
class JaggedTensor:
    flat: list
    counts: list
    weights: list | None = None

    def values(self):
        return torch.tensor(self.flat, dtype=torch.int32)

    def lengths(self):
        return torch.tensor(self.counts, dtype=torch.int32)

    def weights_or_none(self):
        return self.weights


@dataclass
class KeyedJaggedTensor(JaggedTensor):
    names: tuple = ("city", "unused", "seen", "user")
    strides: tuple | None = None
    inverse_indices: tuple | None = None

    def keys(self):
        return list(self.names)

    def variable_stride_per_key(self):
        return self.strides is not None

    def stride_per_key(self):
        return list(self.strides)

    def inverse_indices_or_none(self):
        return self.inverse_indices


KEYED = KeyedJaggedTensor([7, 8, 99, 1, 2, 3, 4, 5, 6], [1, 1, 0, 1, 0, 4, 1, 1])
FLOATS = {"price": torch.tensor([0.5, 2.0]), "click": torch.tensor([0.0, 1.0])}
IDS = {"city": torch.tensor([7, 8]), "user": torch.tensor([5, 6])}
PLAIN = FLOATS | IDS | {"seen": (torch.tensor([1, 2, 3, 4]), torch.tensor([0, 4]))}
SAMPLES = [
    {"city": 7, "user": 5, "seen": [], "price": 0.5, "click": False, "note": "text"},
    {"city": 8, "user": 6, "seen": [1, 2, 3, 4], "price": 2, "click": True, "note": "text"},
]


@pytest.fixture(scope="module")
def trainer():
    with build(PROGRAM).Trainer() as trainer:
        yield trainer


def test_a_feature_s_weights_fill_an_input_of_their_own():
    text = """
    pipeline weighted
    input user : id
    input seen : ids(max = 3)
    input seen_weights : floats(max = 3)
    table items (rows = 9, dim = 2)
    graph { bag = sum(items[seen] * seen_weights) + items[user] }
    loss mse(bag, 0)
    output bag = bag
    """
    with build(text).Trainer() as trainer:
        rows = trainer.state_dict()["items.weight"]
        (found,) = trainer.predict([replace(KEYED, weights=torch.arange(9.0))])
        with pytest.raises(BatchError, match="has 9 values, but 2 weights"):
            list(trainer.predict([replace(KEYED, weights=torch.ones(2))]))
    last_three = 4 * rows[2] + 5 * rows[3] + 6 * rows[4]
    torch.testing.assert_close(found["bag"], torch.stack([rows[5], rows[6] + last_three]))


def test_jagged_tensors_and_a_loader_of_samples_equal_a_plain_batch(trainer):
    jagged = FLOATS | IDS | {"seen": JaggedTensor([1, 2, 3, 4], [0, 4])}
    keyed = [FLOATS | {"sparse": replace(KEYED, strides=given)} for given in (None, (2,) * 4)]
    wanted, *others = trainer.predict([PLAIN, *keyed, jagged])
    collate = pickle.loads(pickle.dumps(trainer.collate))  # as a loader's workers get it
    others += trainer.predict(DataLoader(SAMPLES, batch_size=2, collate_fn=collate))
    assert_same(others, [wanted] * 4)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (KEYED, "the batch has no input `price`"),
        (PLAIN | {"sparse": KEYED}, "the batch has input `city` twice"),
        ({"sparse": replace(KEYED, weights=[1.0] * 9)}, "has weights"),
        ({"sparse": replace(KEYED, strides=(1, 3, 2, 2))}, "same number of samples for every key"),
        ({"sparse": replace(KEYED, strides=(2,) * 4, inverse_indices=())}, "the same number of"),
        ({"sparse": replace(KEYED, flat=[1])}, "has 1 values, but lengths that sum to 9"),
        (PLAIN | {"user": JaggedTensor([5, 6], [2, 0])}, "`user` is one id a sample"),
    ],
)
def test_what_has_no_meaning_here_is_refused(trainer, batch, message):
    with pytest.raises(BatchError, match=message):
        list(trainer.predict([batch]))


def test_samples_that_cannot_be_joined_are_named(trainer):
    with pytest.raises(BatchError, match="only some samples have input `user`"):
        trainer.collate([{"user": 1}, {}])
    with pytest.raises(BatchError, match="the samples' `user` cannot be joined"):
        trainer.collate([{"user": 1}, {"user": "ann"}])


def test_tables_load_under_torchrecs_names(trainer):
    users, cities = torch.rand(50, 4), torch.rand(13, 4)
    theirs = {"sparse.ebc.embedding_bags.users.weight": users, "embeddings.cities.weight": cities}
    trainer.load_state_dict(theirs, strict=False)
    loaded = trainer.state_dict()
    assert_same([loaded["users.weight"], loaded["cities.weight"]], [users, cities])
    with pytest.raises(StateError, match=r"would both be `users\.weight`"):
        trainer.load_state_dict(theirs | {"users.weight": users}, strict=False)


def test_padding_is_dropped_from_tensors_before_max_and_hash():
    spec = lower(
        parse(PROGRAM.replace("input seen", "input seen : ids(max = 3, hash = 7, padding = 0)\n#"))
    )
    padded = torch.tensor([[5, 7, 0, 0, 0], [1, 2, 0, 3, 4]])
    for seen in (padded, (padded.flatten(), torch.tensor([5, 5]))):
        batch = snapshot(PLAIN | {"seen": seen}, [each.name for each in spec.inputs])
        lists = checked(batch, spec, spec.train).lists["seen"]
        assert lists.values.tolist() == bucket([5, 7, 2, 3, 4], 7).tolist()
        assert lists.lengths.tolist() == [2, 3]
