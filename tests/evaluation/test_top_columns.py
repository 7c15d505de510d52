"""The most probable label of each row of sparse estimates."""

import numpy as np
from scipy.sparse import csr_array

from nodeloom.evaluation.targets.classification import find_top_columns


def test_find_top_columns_sparse_equals_dense_argmax():
    rng = np.random.default_rng(0)
    matrix = csr_array(rng.integers(3, size=(200, 5)) * (rng.random((200, 5)) < 0.4))[:, [3, 0, 4, 2, 1]]
    matrix.data[::7] = 0
    assert np.array_equal(find_top_columns(matrix), matrix.toarray().argmax(axis=1))
    assert find_top_columns(csr_array((2, 3))).tolist() == [0, 0]
