"""The solver of examples/conjugate_gradients.py."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

from examples.conjugate_gradients import heat_step, solve

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize("side", [2, 150])
async def test_it_equals_scipys_solution(rt, side):
    matrix, b = heat_step(side), np.random.default_rng(1).random(side**2, "float32")
    x, turns = await solve(rt.devices[0], matrix, b)
    np.testing.assert_allclose(x, linalg.spsolve(matrix, b.astype("float64")), rtol=1e-3)
    assert 0 < turns <= 300 and rt.stats().view_copies == 0


async def test_zeros_need_no_turn_and_an_unfit_matrix_is_refused(rt):
    x, turns = await solve(rt.devices[0], heat_step(2), np.zeros(4, "float32"))
    assert (list(x), turns) == ([0] * 4, 0)
    with pytest.raises(ArithmeticError, match="positive definite"):
        await solve(rt.devices[0], sparse.csr_array(-np.eye(3)), np.ones(3, "float32"))
