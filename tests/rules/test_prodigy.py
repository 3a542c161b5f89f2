"""What Prodigy asks of the engine: state that all arrays share."""

import copy

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal, ones
from ..table import PAIRED_CASES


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
