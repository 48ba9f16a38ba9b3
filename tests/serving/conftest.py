from functools import cache

import numpy as np
import pytest

from tests.support import rankers
from tests.support.servers import Trained


class Ranker(Trained):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._scores = {}

    def check(self, answer, inputs):
        """The answer's scores are `predict`'s."""
        content = tuple((name, values.tobytes()) for name, values in inputs.items())
        if content not in self._scores:
            self._scores[content], _ = self.predict(rankers.batch_of([inputs]))["click"]
        scores = self._scores[content]
        assert answer.outputs["click"].shape == scores.shape
        np.testing.assert_allclose(answer.outputs["click"], scores, rtol=0, atol=1e-5)
        return answer


@pytest.fixture(scope="session")
def ranker_of(tmp_path_factory):
    @cache
    def make(*arguments, **options):
        return Ranker(rankers.program(*arguments, **options), tmp_path_factory.mktemp("ranker"))

    return make


@pytest.fixture
def ranker(ranker_of):
    return ranker_of()
