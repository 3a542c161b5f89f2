"""What Muon and Prodigy ask of the engine: a transform of whole matrices, and state that all arrays share."""

import copy

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal, ones
from ..table import PAIRED_CASES, Case


def test_each_matrix_of_a_stack_follows_its_own_group_and_may_sit_out(xp):
    rng, case = np.random.default_rng(0), PAIRED_CASES["muon"]
    shapes, groups = [(4, 6), (4, 6), (6, 4), (4, 6), (1, 5)], [{}, {"ns_steps": 1}, {}, {"adjust_lr_fn": None}, {}]
    starts = [normal(rng, shape, "float64") for shape in shapes]
    params, models = (
        list(map(xp.array, starts)),
        [Model(case.but(**own), x) for own, x in zip(groups, starts, strict=True)],
    )
    opt = case.optimizer([own | {"params": x} for own, x in zip(groups, params, strict=True)], ns_dtype=np.float64)
    for step in range(4):
        grads = [None if at == step else normal(rng, shape, "float64") for at, shape in enumerate(shapes)]
        opt.step([grad if grad is None else xp.array(grad) for grad in grads])
        for model, grad in zip(models, grads, strict=True):
            if grad is not None:
                model.step(grad)
    for param, model in zip(params, models, strict=True):
        assert_close(param, model.param, 4)


@pytest.mark.parametrize(("ns_dtype", "share"), [(None, 0.01), ("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("size", [1e-6, 1e25])
def test_16_bit_products_take_gradients_of_any_size(xp, ns_dtype, share, size):
    if ns_dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    grad, model = normal(np.random.default_rng(0), (24, 40)) * size, Model(Case("Muon", {}, ()), np.zeros((24, 40)))
    og.Muon(param := xp.zeros((24, 40), "float32"), ns_dtype=ns_dtype).step(xp.array(grad))
    model.step(grad)
    assert np.linalg.norm(host(param) - model.param) < share * np.linalg.norm(model.param)


def test_muon_refuses_what_is_no_matrix(xp):
    opt = og.Muon(param := ones(xp, (2, 2)))
    for call in (
        lambda: og.Muon([param, ones(xp)]),
        lambda: opt.add_param_group({"params": ones(xp, (2, 2, 2))}),
        lambda: opt.replace(0, ones(xp)),
        lambda: og.muon_step(ones(xp), ones(xp), ones(xp)),
    ):
        with pytest.raises(ValueError, match=r"only supports 2D.*Combined"):
            call()
    with pytest.raises(ValueError, match="update_out: expected None"):
        og.muon_step(param, *ones(xp, (2, 2, 2)), update_out=param.copy())


def test_a_library_that_cannot_multiply_is_found_before_anything_is_written(xp, monkeypatch):
    monkeypatch.setattr("optim_gpu.rules.muon._product", lambda *_: __import__("no_cublas"))
    opt = og.Muon(param := ones(xp, (2, 2)))
    with pytest.raises(ImportError):
        opt.step(param + 1)
    assert (opt.state[0]["step"], host(opt.state[0]["momentum_buffer"]).any(), host(param).min()) == (0, False, 1)


@pytest.mark.kernel_family
def test_prodigys_arrays_of_any_dtype_and_presence_step_like_one_array(xp):
    case, rng = PAIRED_CASES["prodigy"], np.random.default_rng(0)
    start = normal(rng, 40_100, "float32")
    parts = [xp.array(start[:40_000]), xp.array(start[40_000:], "float64"), xp.zeros(0, "float32"), ones(xp)]
    opt, model = case.optimizer(parts), Model(case, start)
    for step in range(5):
        grad = normal(rng, len(start)) + 1
        opt.step(
            [xp.array(grad[:40_000]), xp.array(grad[40_000:]), parts[2].copy(), 0 * parts[3] if step == 0 else None]
        )
        model.step(grad)
    assert_close(np.concatenate([host(part) for part in parts[:2]]), model.param, 5, "float32")
    assert float(opt.state[3]["d"]) == pytest.approx(model.state["d"], rel=1e-6) != case.options["d0"]


def test_prodigys_shared_state_stays_on_a_skipped_step_and_without_a_gradient_to_learn_from(xp):
    opt = og.Prodigy(param := ones(xp), d0=0.5, weight_decay=0.1, skip_nonfinite=True, zero_grad=True)
    for grad in (0, np.inf):
        opt.step(xp.full(3, grad, "float32"))
    assert [float(opt.state[0][name]) for name in ("d", "d_max", "d_numerator", "k")] == [0.5, 0.5, 0, 0]
    assert (host(param) == 1).all()


def test_prodigys_shared_state_is_assigned_copied_and_required_in_a_checkpoint(xp):
    opt = og.Prodigy([ones(xp), ones(xp)])
    opt.step([ones(xp), None])
    opt.state[0]["d"] = np.float64(0.25)
    opt.reset(0)
    assert float(copy.deepcopy(opt).state[0]["d"]) == opt.state_dict()["global_state"]["d"] == 0.25
    with pytest.raises(ValueError, match="global_state"):
        opt.load_state_dict({name: x for name, x in opt.state_dict().items() if name != "global_state"})
    opt.load_state_dict(og.Prodigy([ones(xp), ones(xp)]).state_dict())
    assert float(opt.state[0]["d"]) == 1e-6


def test_prodigy_starts_afresh_when_a_load_resets_every_parameter(xp):
    old = og.Prodigy({"x": xp.zeros(2)}, d0=0.1)
    for _ in range(9):
        old.step([xp.ones(2)])
    assert old.state["x"]["d"] > 0.1
    new, fresh = (og.Prodigy({"y": xp.ones(2)}, d0=0.1) for _ in range(2))
    assert new.load_state_dict(old.state_dict(), strict=False) == ["y"]
    for each in (new, fresh):
        each.step([xp.ones(2)])
    assert new.param_groups[0]["params"][0].tolist() == fresh.param_groups[0]["params"][0].tolist()


def test_muons_coefficients_may_have_any_sign():
    og.Muon(w := np.zeros((1, 1)), lr=1, ns_coefficients=(-1, 2, -3), ns_steps=1).step(np.ones((1, 1)))
    assert w.item() == pytest.approx(2)


def test_muon_divides_a_tiny_momentum_by_eps(xp):
    og.muon_step(w := xp.zeros((1, 1)), xp.ones((1, 1)), xp.zeros((1, 1)), lr=1, momentum=0, ns_steps=0, eps=4)
    assert w.item() == -0.25


def test_a_frozen_array_has_no_say_in_prodigys_estimate(xp):
    def estimate(frozen_gradient):
        opt = og.Prodigy([xp.zeros(2), xp.zeros(2)], d0=0.1)
        opt.step([xp.ones(2), xp.ones(2)])
        opt.lr_mult = {1: 0}
        for _ in range(9):
            opt.step([xp.ones(2), frozen_gradient])
        return opt.state[0]["d"].item()

    assert 0.1 < estimate(None) == estimate(xp.ones(2))


def test_a_checkpoint_with_other_shared_state_is_refused():
    (opt := og.Prodigy(np.ones(1))).step(np.ones(1))
    saved = opt.state_dict()
    del saved["global_state"]["d_max"]
    with pytest.raises(ValueError, match="global_state: expected"):
        opt.load_state_dict(saved)
