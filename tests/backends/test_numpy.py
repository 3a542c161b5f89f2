import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes

from ..table import every_rule


@every_rule
@pytest.mark.parametrize("grad", [lambda shape: np.ones(shape, "float32"), lambda shape: np.ones(shape, order="F")])
def test_temporaries_do_not_grow_with_the_arrays(case, grad):
    param, grad = np.ones((2500, 2000), "float32"), grad((2500, 2000))
    state = case.new_state(np, param)
    peak = peak_bytes(
        lambda: case.function(param, grad, state, step=1, weight_decay=0.1, maximize=True, backend="numpy")
    )
    assert peak < 4e6 < param.nbytes
    assert param.min() == param.max() != 1


def test_the_callers_error_mode_cannot_stop_a_step_halfway():
    params = [np.ones(2, "float32"), np.ones(2, "float32")]
    with np.errstate(all="raise"):
        og.Adam(params, lr=0.1, backend="numpy").step([np.full(2, np.inf, "float32"), np.ones(2, "float32")])
    assert params[1] == pytest.approx(0.9)
