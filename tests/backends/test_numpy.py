import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes
from optim_gpu.backends.numpy import passes
from optim_gpu.rules import lamb

from ..support import everything, normal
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


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("order", "CF")
def test_a_trial_that_keeps_its_state_gives_the_bits_of_one_on_copies(dtype, order, monkeypatch):
    def trained():
        rng = np.random.default_rng(0)
        params = [normal(rng, shape, dtype) for shape in ((300, 500), (0, 2), (3, 1))]
        options = {"weight_decay": 0.1, "clip_norm": 9, "ema_decay": 0.5, "zero_grad": True, "skip_nonfinite": True}
        opt = og.LAMB(params, backend="numpy", **options)
        for factor in (1, np.nan, 2):
            opt.step(grads := [np.asarray(normal(rng, each.shape, dtype) * factor, order=order) for each in params])
            assert not any(grad.any() for grad in grads)
        return everything(opt)

    kept = trained()
    monkeypatch.setattr(passes, "_trial_advances", lambda variant: False)
    assert kept == trained()


def test_a_formula_derived_from_lambs_is_applied_whole():
    class Halted(lamb.Formula):
        def apply(self, *chunks, out, spare):
            super().apply(*chunks, out=out, spare=spare)
            out[1:] = 0

    options = {"betas": (0.9, 0.999), "eps": 1e-6, "trust_ratio": True}
    declared = {"options": options, "states": ["m", "v"], "struct": "LAMB", "trial": True}
    source = lamb.RULE.source.text
    rule = og.Rule("Halted", lr=0.1, cuda=source, formula=Halted, reads_weights=True, **declared)
    type("Halted", (og.Optimizer,), {}, rule=rule)(param := np.ones(2), backend="numpy").step(np.ones(2))
    assert param[0] < param[1] == 1
