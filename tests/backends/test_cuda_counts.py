"""The work of a warm step, as a simulated device counts it."""

import numpy as np
import pytest

import optim_gpu as og
from bench.workloads import elements, resnet50

from ..support import ones
from ..table import every_case, every_rule

#: ResNet-50's 161 arrays, the large ones with a sixteenth of their rows.
SHAPES = [(shape[0] // 16, *shape[1:]) if len(shape) > 1 else shape for shape in resnet50()]


def arrays(cupy, shapes=SHAPES):
    return [ones(cupy, shape) for shape in shapes]


@every_rule
def test_a_bound_step_over_resnet50(cupy, trace, case):
    params = arrays(cupy)
    opt = case.optimizer([{"params": params[:80]}, {"params": params[80:], "lr": 0.5}], grads=arrays(cupy))
    opt.step()
    with trace() as counts:
        opt.step()
    _, apply = counts.launches
    assert (counts.syncs, counts.modules_loaded, counts.uploads, counts.downloads, counts.allocated_bytes) == (0,) * 5
    least = (4 + 8 * (1 + len(case.states))) * elements(SHAPES)
    assert least <= counts.bytes_moved <= 1.02 * least
    assert sum(launch.bytes_in_16_byte_accesses for launch in counts.launches) >= 0.98 * counts.bytes_moved
    assert apply.name == f"og_{case.rule.lower()}_float32_dense"
    if case.rule == "Adam":
        assert apply.instructions <= 20 * elements(SHAPES)


@every_case
def test_dense_float32_kernels_are_lean(cupy, trace, case):
    param, grad = ones(cupy, 4099), ones(cupy, 4099)
    opt, state = case.optimizer(param), case.new_state(cupy, param)
    opt.step(grad)
    with trace() as counts:
        opt.step(grad)
        case.function(param, grad, state, step=1)
    _, dense, direct = counts.launches
    for launch in (dense, direct):
        assert launch.registers <= 64
        assert (launch.spilled_bytes, launch.local_accesses) == (0, 0)
    assert dense.float64_instructions == 0


def test_new_gradients_cost_one_upload_and_no_wait(cupy, trace):
    opt, first, second = og.Adam(arrays(cupy, [5] * 300)), arrays(cupy, [5] * 300), arrays(cupy, [5] * 300)
    opt.step(first)
    second[7] = None
    with trace() as counts:
        opt.lr = 0.5
        opt.step(second)
    assert (len(counts.launches), counts.uploads, counts.syncs, counts.allocated_bytes) == (2, 1, 0, 0)


def test_no_change_of_value_compiles_or_waits(cupy, trace):
    p, g, m, v = arrays(cupy, [5] * 4)
    opt = og.Adam(ones(cupy, 5), grads=g)
    opt.step()
    og.adam_step(p, g, m, v, step=1)
    with trace() as counts:
        for step in range(1, 101):
            values = {"lr": 1 / step, "betas": (0.5 / step, 0.9), "eps": step, "weight_decay": step % 2 / 10}
            values |= {"maximize": step % 3 == 0, "eps_hat": step % 5 == 0}
            opt.param_groups[0].update(values)
            opt.step()
            og.adam_step(p, g, m, v, step=step, **values)
    assert (len(counts.launches), counts.modules_loaded, counts.syncs) == (300, 0, 0)


def test_a_function_on_one_array_is_one_launch_and_no_upload(cupy, trace):
    p, g, m, v = arrays(cupy, [(30, 7)] * 4)
    with trace() as counts:
        og.adam_step(p, g, m, v, step=1)
    assert (len(counts.launches), counts.uploads, counts.syncs, counts.allocated_bytes) == (1, 0, 0, 0)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)])
def test_arrays_that_share_any_axis_order_are_dense(cupy, trace, order):
    param, grad = (array.transpose(order) for array in arrays(cupy, [(4, 6, 3, 5)] * 2))
    with trace() as counts:
        og.Adam(param).step(grad)
    assert counts.launches[-1].name.endswith("_dense")


def test_state_takes_no_memory_before_the_first_gradient(cupy):
    params, grad = arrays(cupy, [100_000, 3]), ones(cupy)
    before = cupy.get_default_memory_pool().used_bytes()
    opt = og.Adam(params)
    opt.step([None, grad])
    assert cupy.get_default_memory_pool().used_bytes() - before < 10_000
    assert np.isfinite(params[1].get()).all()
