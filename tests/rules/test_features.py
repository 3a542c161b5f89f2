"""The manual's table of rule against feature. tests/distributed has its columns for Sharded and FSDP2."""

from contextlib import nullcontext

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal
from ..table import FEATURES, each_claim, with_options

SHAPE, STEPS = (6, 16), 3


def test_the_table_has_every_rule_and_no_other_feature():
    assert all({*rules} == {*og.OptimizerType} for rules in FEATURES.values())
    assert len(FEATURES) == 9


def try_out(rule, works, cause, dtype="float64", given={}, modelled=None, rows=None):  # noqa: B006
    """It follows the model, or else is refused with the weights unchanged. `rows` makes a gradient of some rows."""
    rng, case = np.random.default_rng(0), with_options(rule)
    param = (start := normal(rng, SHAPE, dtype)).copy()
    model = Model(case.but(**given if modelled is None else modelled), start)
    with nullcontext() if works else pytest.raises((TypeError, ValueError), match=cause):
        opt = case.optimizer(param, backend="numpy", **given)
        for _ in range(STEPS):
            opt.step(rows(grad := normal(rng, SHAPE, dtype)) if rows else (grad := normal(rng, SHAPE, dtype)))
            model.step_rows([1, 4], grad[[1, 4]]) if rows else model.step(grad)
    if not works:
        assert (param == start).all()
    elif "state_dtype" not in given:
        assert_close(param, model.param, STEPS)
    else:
        assert given["state_dtype"] in [each.dtype.name for name, each in opt.state[0].items() if name != "step"]
        assert np.linalg.norm(param - model.param) < 0.1 * np.linalg.norm(start - model.param)


@each_claim("step function")
def test_step_function(rule, works):
    assert hasattr(og, f"{rule.lower()}_step") == works


@each_claim("`state_dtype`")
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_state_dtype(rule, works, state_dtype):
    pytest.importorskip("ml_dtypes")
    try_out(rule, works, f"state_dtype: .*{rule}", "float32", {"state_dtype": state_dtype})


@each_claim("array as `lr_mult`")
def test_an_array_as_lr_mult(rule, works):
    rates = np.linspace(0.5, 1, SHAPE[1])
    try_out(rule, works, f"lr_mult: .*{rule}", given={"lr_mult": rates}, modelled={"rates": rates, "lr_mult": 1})


@each_claim("`bounds`")
def test_bounds(rule, works):
    try_out(rule, works, f"bounds: .*{rule}", given={"bounds": (-0.2, 0.3)})


@each_claim("`Rows`, `Masked`")
def test_rows_and_masks(rule, works):
    indices, mask = np.array([1, 4]), np.isin(np.arange(6), [1, 4])
    try_out(rule, works, f"{rule} .*found Rows", rows=lambda grad: og.Rows(indices, grad[indices]))
    try_out(rule, works, f"{rule} .*found Masked", rows=lambda grad: og.Masked(grad, mask))


@each_claim("complex")
def test_complex_parameters(rule, works):
    try_out(rule, works, f"{rule} does not support complex", "complex128")


@each_claim("CUDA graph")
def test_a_cuda_graph(cupy, capture, rule, works):
    def run(replayed):
        param, grad = (cupy.array(normal(np.random.default_rng(seed), SHAPE)) for seed in (0, 1))
        (opt := with_options(rule).optimizer(param, grads=grad)).step()
        step = capture(opt.step).launch if replayed else opt.step
        for _ in range(STEPS):
            grad += 0.5
            step()
        return host(param).tobytes()

    with nullcontext() if works else pytest.raises(RuntimeError, match=f"{rule} on arrays cannot be captured"):
        assert run(replayed=True) == run(replayed=False)
