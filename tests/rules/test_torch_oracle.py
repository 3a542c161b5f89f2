"""torch.optim in float64 as an outside oracle, for every option set that it has too."""

import numpy as np
import pytest

from ..support import assert_close, normal
from ..table import CASES

torch = pytest.importorskip("torch")

OURS_ALONE = {"lr_in_momentum", "eps_in_sqrt", "eps_hat", "bias_correction"}
SHARED = {
    name: case for name, case in CASES.items() if hasattr(torch.optim, case.rule) and not OURS_ALONE & set(case.options)
}
STEPS = 40


@pytest.fixture(autouse=True)
def _scalars_in_float64():
    """torch keeps NAdam's product in its default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("case", SHARED.values(), ids=SHARED.keys())
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_weights_and_state_match_torch(xp, case, dtype):
    rng = np.random.default_rng(3)
    starts = [normal(rng, shape, dtype) for shape in [(4, 9), (11,)]]
    params, tensors = [xp.array(start) for start in starts], [torch.tensor(start) for start in starts]
    options = {"alpha" if (case.rule, k) == ("RMSprop", "rho") else k: v for k, v in case.options.items()}
    factor = options.pop("lr_mult", 1)
    ours, theirs = case.optimizer(params), getattr(torch.optim, case.rule)(tensors, **options)
    lr = theirs.param_groups[0]["lr"]
    assert ours.lr == lr
    for step in range(STEPS):
        ours.lr = lr / (1 + step % 3)
        theirs.param_groups[0]["lr"] = ours.lr * factor
        # The second parameter sits out every third step, the first included.
        grads = [normal(rng, (4, 9), dtype), normal(rng, 11, dtype) if step % 3 else None]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad)
        theirs.step()
        ours.step([None if grad is None else xp.array(grad) for grad in grads])
    for key, (param, tensor) in enumerate(zip(params, tensors, strict=True)):
        assert_close(param, tensor.numpy(), STEPS)
        assert set(theirs.state[tensor]) - {"step"} == set(case.states)
        for name, expected in theirs.state[tensor].items():
            if name == "step":
                assert ours.state[key]["step"] == expected
            else:
                assert_close(ours.state[key][name], expected.numpy(), STEPS)
